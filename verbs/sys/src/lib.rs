#![doc = include_str!("../README.md")]
#![allow(non_camel_case_types, unsafe_code)]

#[macro_use]
mod declare;

mod cm;
mod constants;
mod device;
#[cfg(test)]
mod layout;
#[cfg(feature = "load")]
mod library;
mod objects;
mod work;

#[cfg(feature = "load")]
pub use crate::library::*;
pub use crate::{cm::*, constants::*, device::*, objects::*, work::*};
