//! What the queues share: the subsystem, and a controller for each host's visit to it.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use iwarp::Connection;
use parking_lot::{Mutex, RwLock};

use crate::{
    disk::Disk,
    wire::{MAX_DEPTH, Status, VERSION, require},
};

pub(crate) struct Subsystem {
    pub(crate) nqn: String,
    pub(crate) disk: Disk,
    /// Controller `n` is at index `n - 1`.
    controllers: Mutex<Vec<Weak<Controller>>>,
}

pub(crate) struct Controller {
    pub(crate) id: u16,
    /// It serves the discovery log, and no disk.
    pub(crate) discovery: bool,
    host_nqn: Vec<u8>,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    /// The property CC.
    configuration: u32,
    io_queues: HashMap<u16, Weak<Connection>>,
}

// The offsets of the properties.
const CAP: u32 = 0x00;
const VS: u32 = 0x08;
const CC: u32 = 0x14;
const CSTS: u32 = 0x1c;

impl Subsystem {
    pub(crate) fn new(nqn: String, disk: Disk) -> Self {
        Self { nqn, disk, controllers: Mutex::default() }
    }

    /// A new controller, with the lowest id that is free.
    pub(crate) fn create(&self, host_nqn: &[u8], discovery: bool) -> Arc<Controller> {
        let mut controllers = self.controllers.lock();
        let free = controllers.iter().position(|it| it.strong_count() == 0);
        let index = free.unwrap_or_else(|| {
            controllers.push(Weak::new());
            controllers.len() - 1
        });
        let controller = Arc::new(Controller {
            id: index as u16 + 1,
            discovery,
            host_nqn: host_nqn.into(),
            state: RwLock::default(),
        });
        controllers[index] = Arc::downgrade(&controller);
        controller
    }

    /// The I/O controller `id`, if it belongs to that host.
    pub(crate) fn find(&self, host_nqn: &[u8], id: u16) -> Option<Arc<Controller>> {
        let index = usize::from(id).checked_sub(1)?;
        let controller = self.controllers.lock().get(index)?.upgrade()?;
        (controller.host_nqn == host_nqn && !controller.discovery).then_some(controller)
    }
}

impl Controller {
    pub(crate) fn property(&self, offset: u32) -> Result<u64, Status> {
        let state = self.state.read();
        match offset {
            // The NVM command set, 15 s to get ready, and the depth of a queue.
            CAP => Ok(1 << 37 | 30 << 24 | u64::from(MAX_DEPTH - 1)),
            VS => Ok(VERSION.into()),
            CC => Ok(state.configuration.into()),
            CSTS => Ok(u64::from(state.is_shut_down()) << 3 | u64::from(state.is_enabled())),
            _ => Err(Status::InvalidField),
        }
    }

    pub(crate) fn set_property(&self, offset: u32, value: u32) -> Result<(), Status> {
        require(offset == CC, Status::InvalidField)?;
        self.configure(value);
        Ok(())
    }

    /// Disables the controller, which ends its I/O queues.
    pub(crate) fn reset(&self) {
        self.configure(0);
    }

    pub(crate) fn is_shut_down(&self) -> bool {
        self.state.read().is_shut_down()
    }

    pub(crate) fn attach(&self, queue: u16, connection: &Arc<Connection>) -> Result<(), Status> {
        let mut state = self.state.write();
        require(state.is_enabled(), Status::OutOfSequence)?;
        let slot = state.io_queues.entry(queue).or_default();
        require(slot.strong_count() == 0, Status::OutOfSequence)?;
        *slot = Arc::downgrade(connection);
        Ok(())
    }

    /// Runs `command` if the controller is enabled. A reset waits for it, so that no stale write
    /// can land after the host has started over.
    pub(crate) fn while_enabled<T>(
        &self,
        command: impl FnOnce() -> Result<T, Status>,
    ) -> Result<T, Status> {
        let state = self.state.read();
        require(state.is_enabled(), Status::OutOfSequence)?;
        command()
    }

    fn configure(&self, configuration: u32) {
        let mut state = self.state.write();
        state.configuration = configuration;
        if !state.is_enabled() {
            // The thread of each wakes with its receives flushed.
            let connections = state.io_queues.drain().filter_map(|(_, it)| it.upgrade());
            connections.for_each(|connection| connection.abort());
        }
    }
}

impl State {
    fn is_enabled(&self) -> bool {
        self.configuration & 1 != 0
    }

    fn is_shut_down(&self) -> bool {
        self.configuration >> 14 & 3 != 0
    }
}
