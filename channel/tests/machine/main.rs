//! The state machine, over a model of a connection.

mod bulk;
mod hostile;
mod net;
mod properties;
mod victim;
mod wire;
