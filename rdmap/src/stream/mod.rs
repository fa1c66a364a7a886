//! One end of an RDMAP stream. `machine` holds its state, out of the parts in `inbound`, `outbound`,
//! the queues and the rest. The other modules each add the methods for one job.

mod aside;
mod close;
mod deadlines;
mod delivery;
mod inbound;
mod input;
mod machine;
mod outbound;
mod receive_queue;
mod responder;
mod send_queue;
mod startup;
mod timers;
mod transmit;
mod watches;

pub use self::{
    machine::{AfterReply, Stream},
    outbound::{BatchLimits, Rest},
    timers::Delivery,
    transmit::Taken,
};
