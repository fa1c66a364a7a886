//! Tasks on one tokio runtime, whose paused clock is the network's.

use std::{
    future::poll_fn,
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{Arc, OnceLock},
    task::{Poll, Waker},
    time::Instant,
};

use iwarp::sim::{self, Port, Simulation, Transport};
use parking_lot::Mutex;
use tokio::{runtime::Builder, time};

use crate::{
    Network, ports,
    world::{LONGEST_RUN, World},
};

/// The network, as the library sees it.
struct Internet(Arc<World>);

/// The task that moves the bytes, and keeps the library's deadlines.
struct Driver {
    world: Arc<World>,
    simulation: Simulation,
    /// Its waker, and when it means to wake by itself.
    asleep: Mutex<Option<(Waker, Option<Instant>)>>,
}

pub(crate) fn block_on<F: Future>(network: Network, future: F) -> F::Output {
    let driver = Arc::new(OnceLock::<Driver>::new());
    let idle = driver.clone();
    let runtime = Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        // Otherwise the clock would jump past what the tasks have just set in motion.
        .on_thread_park(move || _ = idle.get().map(Driver::wake_if_due_sooner))
        .build()
        .expect("a runtime with no I/O can be built");
    let world = Arc::new(runtime.block_on(async { World::on_tokio(network) }));
    let simulation = Simulation::new(Arc::new(Internet(world.clone())));
    let _entered = simulation.enter();
    // Declared again, so that its tasks are dropped within the simulation.
    let runtime = runtime;
    driver.get_or_init(|| Driver { world, simulation, asleep: Mutex::new(None) });
    let mut driver = runtime.spawn(async move { driver.wait().run().await });
    runtime.block_on(async {
        let mut future = pin!(time::timeout(LONGEST_RUN, future));
        poll_fn(|cx| match pin!(&mut driver).poll(cx) {
            Poll::Ready(Err(panic)) => std::panic::resume_unwind(panic.into_panic()),
            _ => future.as_mut().poll(cx),
        })
        .await
        .unwrap_or_else(|_| panic!("deadlock, or still waiting after a day of virtual time"))
    })
}

impl Driver {
    async fn run(&self) {
        let mut alarm = pin!(time::sleep(LONGEST_RUN));
        poll_fn(|cx| {
            let due = self.due();
            if due.is_some_and(|due| due <= self.world.now()) {
                self.world.lock().clear_alarms();
                self.simulation.drive();
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            *self.asleep.lock() = Some((cx.waker().clone(), due));
            if let Some(due) = due {
                alarm.as_mut().reset(due.into());
                _ = alarm.as_mut().poll(cx);
            }
            Poll::Pending
        })
        .await
    }

    fn due(&self) -> Option<Instant> {
        let alarm = self.world.lock().next_alarm().map(|alarm| self.world.epoch + alarm);
        alarm.into_iter().chain(self.simulation.next_turn()).min()
    }

    fn wake_if_due_sooner(&self) {
        let Some(due) = self.due() else { return };
        let asleep = self.asleep.lock().take_if(|(_, until)| until.is_none_or(|until| due < until));
        asleep.inspect(|(waker, _)| waker.wake_by_ref());
    }
}

impl sim::Clock for Internet {
    fn now(&self) -> Instant {
        self.0.now()
    }

    fn idle(&self, _: Option<Instant>) {
        panic!("a blocking call would stop every task of `Network::block_on`: use its async form");
    }

    fn key(&self) -> [u8; 16] {
        self.0.key()
    }
}

impl sim::Network for Internet {
    fn connect(&self, source: Option<IpAddr>, addresses: &[SocketAddr]) -> Box<dyn Transport> {
        Box::new(ports::connect(&self.0, source, addresses))
    }

    fn bind(&self, address: SocketAddr) -> io::Result<Box<dyn Port>> {
        Ok(Box::new(ports::Listening::bind(&self.0, address)?))
    }
}
