//! rdma_cm for reliable connections. Its ports are TCP's, as on siw.

mod address;
mod event;
mod id;
mod listening;

pub(crate) use self::{
    address::source_for,
    event::{Channel, Event, Parameters},
    id::{Id, Ownership},
};
