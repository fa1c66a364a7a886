#![doc = include_str!("../README.md")]

pub mod agent;
pub mod decode;
pub mod lab;
pub mod peer;
pub mod rping;
pub mod suite;
