mod capture;
mod channel;
mod fpdu;
mod hostile;
mod pair;
mod placement;
mod port_mapper;
mod sequence;
mod startup;

pub use capture::capture;
pub use channel::channel;
pub use fpdu::fpdu;
pub use hostile::hostile;
pub use pair::pair;
pub use placement::placement;
pub use port_mapper::port_mapper;
pub use sequence::sequence;
pub use startup::startup;
