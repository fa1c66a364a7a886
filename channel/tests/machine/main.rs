//! The state machine, over a model of a connection.

mod hostile;
mod net;
mod properties;
mod wire;
