//! MPA against the RFCs' examples and a naive model.

mod framing;
mod startup;
