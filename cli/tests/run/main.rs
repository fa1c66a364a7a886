//! `iwarp run`: the command itself, and the programs that judge its library.

mod command;
mod host;
mod infiniband;
mod programs;
mod pyverbs;
mod roce;
mod semantics;
