#![doc = include_str!("../README.md")]
#![allow(non_camel_case_types, unsafe_code)]

#[macro_use]
mod declare;

mod cm;
mod constants;
mod device;
#[cfg(test)]
mod layout;
mod objects;
mod work;

pub use crate::{cm::*, constants::*, device::*, objects::*, work::*};
