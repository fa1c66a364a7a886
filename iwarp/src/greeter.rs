//! Waiting in a task for the Request on a stream that the application has handed over.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use iwarp_engine::{
    Events, Greeting, Interest, Next, Ran, Readiness, Registration, Request, Shard, Signal, Task,
    Turn, rdmap::Wait,
};

use crate::{
    config::Config,
    error::{Error, Result},
};

/// Dropping it closes the stream, unless the Request was taken.
pub(crate) struct Greeter(Arc<Reading>);

struct Reading {
    /// A copy of the stream's descriptor.
    socket: OwnedFd,
    stage: Mutex<Option<Stage>>,
    registration: Registration,
    on_end: Signal,
}

enum Stage {
    Reading(Greeting),
    Ended(Result<Request>),
}

impl Greeter {
    pub(crate) fn start(socket: OwnedFd, greeting: Greeting, config: &Config) -> io::Result<Self> {
        let (stage, registration) =
            (Mutex::new(Some(Stage::Reading(greeting))), Shard::shared()?.register());
        let greeter =
            Self(Arc::new(Reading { socket, stage, registration, on_end: Signal::default() }));
        let Reading { socket, registration, .. } = &*greeter.0;
        registration.start(greeter.0.clone());
        registration.watch(socket, 0, Interest::Read)?;
        let timeout = config.engine.protocol.startup_timeout;
        registration.set_deadline(Some(registration.shard().now() + timeout));
        // What the application read may be the whole Request.
        registration.wake();
        Ok(greeter)
    }

    pub(crate) async fn request(self) -> Result<Request> {
        let Reading { registration, on_end, .. } = &*self.0;
        let ended = || match self.0.stage().take_if(|stage| matches!(stage, Stage::Ended(_)))? {
            Stage::Ended(result) => Some(result),
            Stage::Reading(_) => None,
        };
        registration.shard().wait_async(on_end, ended).await
    }
}

impl Drop for Greeter {
    fn drop(&mut self) {
        let Reading { socket, registration, .. } = &*self.0;
        if !registration.shard().is_inherited() {
            registration.unwatch(socket);
            registration.stop();
        }
    }
}

impl Reading {
    fn stage(&self) -> MutexGuard<'_, Option<Stage>> {
        self.stage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Task for Reading {
    fn run(&self, events: Events, _: Turn) -> Ran {
        let mut stage = self.stage();
        *stage = stage.take().map(|stage| match stage {
            Stage::Reading(greeting) => match greeting.poll() {
                Ok(Err(_)) if events.readiness.contains(Readiness::DEADLINE) => {
                    Stage::Ended(Err(Error::TimedOut(Wait::Request)))
                }
                Ok(Err(greeting)) => Stage::Reading(greeting),
                Ok(Ok(request)) => Stage::Ended(Ok(request)),
                Err(error) => Stage::Ended(Err(error.into())),
            },
            ended => ended,
        });
        drop(stage);
        self.on_end.notify();
        Ran { next: Next::Event, found_work: false }
    }
}
