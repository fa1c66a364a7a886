//! `iwarp run`: the command itself, and the programs that judge its library.

mod command;
mod host;
mod programs;
mod pyverbs;
mod semantics;
