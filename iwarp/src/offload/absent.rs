use iwarp_engine::Io;

use crate::{
    error::Result,
    memory::{PostError, Posted},
};

pub(crate) enum Offloaded {}

#[derive(Clone)]
pub(crate) enum SharedReceives {}

impl Offloaded {
    pub(crate) fn attach(&mut self, _: &Io<'_>) -> Result<()> {
        match *self {}
    }
}

impl SharedReceives {
    pub(crate) fn post(&self, _: u64, _: Posted) -> Result<(), PostError<Posted>> {
        match *self {}
    }

    pub(crate) fn release(self) -> Vec<(u64, Posted)> {
        match self {}
    }
}
