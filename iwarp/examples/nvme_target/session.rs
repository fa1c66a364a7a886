//! What the commands of one queue mean.

use std::{sync::Arc, time::Duration};

use iwarp::Connection;
use tracing::{debug, info};

use crate::{
    controller::{Controller, Subsystem},
    disk::NAMESPACE,
    pages,
    wire::{Command, DISCOVERY_NQN, MAX_QUEUES, Status, require},
};

pub(crate) struct Session<'a> {
    subsystem: &'a Subsystem,
    queue: u16,
    connection: Arc<Connection>,
    /// Absent until the Connect command.
    controller: Option<Arc<Controller>>,
    patience: Option<Duration>,
}

/// How a command succeeded.
pub(crate) enum Reply {
    /// With this result for the response.
    Done(u64),
    /// It waits for an event, and this target has none to report.
    Never,
}

const ADMIN_QUEUE: u16 = 0;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

// The types of Fabrics command.
const PROPERTY_SET: u8 = 0x00;
const CONNECT: u8 = 0x01;
const PROPERTY_GET: u8 = 0x04;

// The opcodes of admin commands.
const GET_LOG_PAGE: u8 = 0x02;
const IDENTIFY: u8 = 0x06;
const ABORT: u8 = 0x08;
const SET_FEATURES: u8 = 0x09;
const GET_FEATURES: u8 = 0x0a;
const EVENT_REQUEST: u8 = 0x0c;
const KEEP_ALIVE: u8 = 0x18;

const DISCOVERY_LOG: u8 = 0x70;
const NUMBER_OF_QUEUES: u8 = 0x07;

impl<'a> Session<'a> {
    pub(crate) fn new(subsystem: &'a Subsystem, queue: u16, connection: Arc<Connection>) -> Self {
        Self { subsystem, queue, connection, controller: None, patience: Some(CONNECT_TIMEOUT) }
    }

    /// How long the host may stay silent on this queue.
    pub(crate) fn patience(&self) -> Option<Duration> {
        self.patience
    }

    /// Runs a command. `data` is what the host sent, or zeroed room for what it is to get.
    pub(crate) fn execute(&mut self, command: &Command, data: &mut [u8]) -> Result<Reply, Status> {
        let Some(controller) = &self.controller else {
            let connects = command.fabrics_type() == Some(CONNECT);
            require(connects, Status::OutOfSequence)?;
            return self.connect(command, data).map(|id| Reply::Done(id.into()));
        };
        match (command.fabrics_type(), self.queue) {
            (Some(CONNECT), _) => Err(Status::OutOfSequence),
            (Some(PROPERTY_GET), ADMIN_QUEUE) => {
                controller.property(command.dword(11)).map(Reply::Done)
            }
            (Some(PROPERTY_SET), ADMIN_QUEUE) => {
                controller.set_property(command.dword(11), command.dword(12))?;
                if controller.is_shut_down() && !controller.discovery {
                    self.subsystem.disk.flush()?;
                }
                Ok(Reply::Done(0))
            }
            (Some(_), _) => Err(Status::InvalidOpcode),
            (None, ADMIN_QUEUE) => {
                controller.while_enabled(|| self.admin(controller, command, data))
            }
            (None, _) => controller
                .while_enabled(|| self.subsystem.disk.execute(command, data))
                .map(|()| Reply::Done(0)),
        }
    }

    /// Gives the id of the controller that the queue now belongs to.
    fn connect(&mut self, command: &Command, data: &[u8]) -> Result<u16, Status> {
        let (format, queue) = (command.dword(10) as u16, (command.dword(10) >> 16) as u16);
        require(format == 0, Status::ConnectFormat)?;
        require(data.len() == 1024, Status::DataLength)?;
        let wanted = u16::from_le_bytes([data[16], data[17]]);
        let (nqn, host_nqn) = (until_nul(&data[256..512]), until_nul(&data[512..768]));
        let discovery = queue == ADMIN_QUEUE && nqn == DISCOVERY_NQN.as_bytes();
        let known = discovery || nqn == self.subsystem.nqn.as_bytes();
        require(known && queue == self.queue, Status::ConnectParameters)?;

        let controller = if queue == ADMIN_QUEUE {
            require(wanted == pages::ANY_CONTROLLER, Status::ConnectParameters)?;
            let keep_alive = Duration::from_millis(command.dword(12).into());
            self.patience = Some(keep_alive).filter(|it| !it.is_zero());
            self.subsystem.create(host_nqn, discovery)
        } else {
            let controller = self.subsystem.find(host_nqn, wanted);
            let controller = controller.ok_or(Status::ConnectParameters)?;
            controller.attach(queue, &self.connection)?;
            // It lives as long as the admin queue does.
            self.patience = None;
            controller
        };
        let host = host_nqn.escape_ascii();
        info!(%host, "connected queue {queue} of controller {}", controller.id);
        Ok(self.controller.insert(controller).id)
    }

    fn admin(
        &self,
        controller: &Controller,
        command: &Command,
        data: &mut [u8],
    ) -> Result<Reply, Status> {
        let result = match (command.opcode(), command.dword(10) as u8) {
            (IDENTIFY, structure) => {
                let page = self.identify(controller, structure, command.namespace())?;
                require(data.len() == page.len(), Status::DataLength)?;
                data.copy_from_slice(&page);
                0
            }
            (GET_LOG_PAGE, DISCOVERY_LOG) if controller.discovery => {
                // The address that this host reached, as the listener's may be a wildcard.
                let address = self.connection.local_addr().ok_or(Status::InvalidLogPage)?;
                let log = pages::discovery_log(&self.subsystem.nqn, address);
                let offset = usize::try_from(command.qword(12)).ok();
                let rest = offset.and_then(|offset| log.get(offset..));
                let rest = rest.ok_or(Status::InvalidField)?;
                let len = rest.len().min(data.len());
                data[..len].copy_from_slice(&rest[..len]);
                0
            }
            (GET_LOG_PAGE, _) => return Err(Status::InvalidLogPage),
            // Submission and completion queues, each counted from zero.
            (SET_FEATURES | GET_FEATURES, NUMBER_OF_QUEUES) => u64::from(MAX_QUEUES - 1) * 0x1_0001,
            (SET_FEATURES | GET_FEATURES, _) => return Err(Status::InvalidField),
            (KEEP_ALIVE, _) => {
                debug!("kept alive");
                0
            }
            // "Not aborted", which is always allowed.
            (ABORT, _) => 1,
            (EVENT_REQUEST, _) => return Ok(Reply::Never),
            _ => return Err(Status::InvalidOpcode),
        };
        Ok(Reply::Done(result))
    }

    fn identify(
        &self,
        controller: &Controller,
        structure: u8,
        namespace: u32,
    ) -> Result<Vec<u8>, Status> {
        match (structure, namespace) {
            (1, _) if controller.discovery => Ok(pages::controller(controller, DISCOVERY_NQN)),
            _ if controller.discovery => Err(Status::InvalidField),
            (0, NAMESPACE) => Ok(pages::namespace(&self.subsystem.disk)),
            (1, _) => Ok(pages::controller(controller, &self.subsystem.nqn)),
            (2, after) => Ok(pages::namespaces_after(after)),
            (3, NAMESPACE) => Ok(pages::namespace_descriptors(&self.subsystem.nqn)),
            (0 | 3, _) => Err(Status::InvalidNamespace),
            _ => Err(Status::InvalidField),
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let (Some(controller), ADMIN_QUEUE) = (&self.controller, self.queue) {
            controller.reset();
        }
    }
}

fn until_nul(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or(field)
}
