//! One suite for the public API, run on every pairing of back ends.
//!
//! In each case `a` is the initiator and `b` the responder. A case states the capabilities that it
//! needs, and is skipped by name where they are lacking.

pub(crate) mod endings;
pub(crate) mod futures;
pub(crate) mod memory;
pub(crate) mod operations;
pub(crate) mod queues;
pub(crate) mod startup;
pub(crate) mod styles;

use std::{net::Ipv4Addr, ops::Deref, sync::OnceLock, time::Duration};

use iwarp::{
    Access, Backend, Buffer, Capabilities, Completion, CompletionQueue, Config, Connection, Error,
    Exposed, Incoming, Listener, Outcome, Outgoing, Received, Work,
};

/// Calls a macro with the list of cases. One that is left out is dead code, which fails the lints.
macro_rules! each_case {
    ($with:ident) => {
        $with! {
            startup:
                private_data_goes_both_ways a_rejection_carries_private_data
                too_much_private_data_is_refused work_posted_before_connecting_is_sent
                the_responder_can_speak_first read_limits_are_negotiated
                nobody_listens an_initiator_can_pause_after_the_reply an_early_reply_arrives;
            operations:
                sends_of_many_sizes writes_and_reads_of_many_sizes empty_operations
                gather_and_scatter_lists copied_sends_leave_the_original_free
                unsignalled_work_completes_in_silence a_fence_waits_for_reads
                a_list_leaves_in_one_call a_list_stops_at_its_first_refusal
                reads_queue_behind_ord completions_keep_posting_order
                a_send_invalidates the_receiver_learns_of_invalidation
                a_solicited_message_wakes other_messages_do_not_wake
                atomics_apply_their_masks atomics_are_atomic_across_connections immediate_data
                what_is_lacking_is_refused bad_work_comes_back a_full_queue_refuses;
            memory:
                owned_memory_is_not_copied a_pool_serves_many_connections
                the_ranges_of_an_arena_are_used_in_place a_range_is_exposed_alone foreign_memory_is_used_in_place
                freed_memory_is_not_confused_with_new a_shared_buffer_is_read_only
                a_shared_region_is_one_memory a_part_of_a_region_is_a_source_or_sink an_stag_is_of_one_connection rights_are_enforced
                a_revoked_region_is_untouched revoking_in_mid_message_stops_placement
                revoking_the_sink_of_a_read_fails_it a_watch_sees_a_write the_offset_can_be_chosen;
            queues:
                one_completion_queue_serves_many one_receive_queue_serves_many
                a_failure_harms_no_neighbour a_sleeping_application_is_served
                one_thread_posts_while_another_waits a_late_receive_is_waited_for;
            endings:
                a_close_delivers_all_that_was_posted a_drop_closes one_half_outlives_the_other
                an_abort_returns_all_memory a_terminate_reaches_the_peer a_long_message_fails_its_receive;
            futures:
                each_task_gets_its_own_result any_executor_will_do a_full_queue_makes_callers_wait
                a_list_gives_back_each_memory a_confirmed_write_is_in_place atomics_give_what_they_fetched
                a_dropped_receive_loses_no_message a_dropped_read_keeps_its_sink
                a_dropped_call_holds_what_it_named a_dropped_call_that_waited_is_never_sent
                a_failure_ends_every_future a_close_ends_receives_and_calls
                a_busy_task_lets_others_run
                a_waker_may_own_its_future;
            styles:
                blocking polling polling_then_blocking polling_sees_a_close in_a_mio_loop on_tokio;
        }
    };
}

/// Far beyond any wait that ends, even on a loaded emulator.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// The capability for want of which a case did not run.
#[derive(Debug)]
pub(crate) struct Lacks(pub(crate) &'static str);

pub(crate) type Verdict = Result<(), Lacks>;

/// Skips the case unless the initiator `a` or the responder `b` has a capability.
macro_rules! need {
    ($setup:ident: $($end:ident . $capability:ident),*) => {$(
        if !$setup.capabilities().$end.$capability {
            return Err($crate::suite::Lacks(stringify!($capability)));
        }
    )*};
}

pub(crate) use need;

pub(crate) struct Setup {
    pub(crate) backends: Both<Backend>,
    address: Ipv4Addr,
    capabilities: OnceLock<Both<Capabilities>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Both<T> {
    pub(crate) a: T,
    pub(crate) b: T,
}

/// A connection with its queue.
pub(crate) struct End {
    pub(crate) connection: Connection,
    pub(crate) queue: CompletionQueue,
}

impl Setup {
    pub(crate) fn new(a: Backend, b: Backend, address: Ipv4Addr) -> Self {
        Self { backends: Both { a, b }, address, capabilities: OnceLock::new() }
    }

    pub(crate) fn capabilities(&self) -> Both<Capabilities> {
        *self.capabilities.get_or_init(|| {
            let (a, b) = self.pair();
            assert_eq!((a.backend(), b.backend()), (self.backends.a, self.backends.b));
            Both { a: a.capabilities(), b: b.capabilities() }
        })
    }

    pub(crate) fn configs(&self) -> Both<Config> {
        let config = Config::default()
            .startup_timeout(PATIENCE)
            .close_timeout(PATIENCE)
            .queue_depths(128, 128);
        Both { a: config.clone().backend(self.backends.a), b: config.backend(self.backends.b) }
    }

    pub(crate) fn listen(&self, config: &Config) -> Listener {
        Listener::bind((self.address, 0), config).unwrap()
    }

    /// An initiator that has not started, and the listener that it is meant for.
    pub(crate) fn outgoing(
        &self,
        queue: &CompletionQueue,
        configs: &Both<Config>,
    ) -> (Outgoing, Listener) {
        let listener = self.listen(&configs.b);
        (Outgoing::new(listener.local_addr(), queue, &configs.a).unwrap(), listener)
    }

    pub(crate) fn pair(&self) -> (End, End) {
        self.pair_with(&self.configs(), &queue(), &queue())
    }

    pub(crate) fn pair_with(
        &self,
        configs: &Both<Config>,
        a: &CompletionQueue,
        b: &CompletionQueue,
    ) -> (End, End) {
        let (outgoing, listener) = self.outgoing(a, configs);
        let initiator = End::new(outgoing.start(&[]).unwrap(), a);
        let responder = End::new(accept(&listener).accept(b, &[]).unwrap(), b);
        await_startup(&initiator, &responder);
        (initiator, responder)
    }
}

impl End {
    pub(crate) fn new(connection: Connection, queue: &CompletionQueue) -> Self {
        Self { connection, queue: queue.clone() }
    }

    #[track_caller]
    pub(crate) fn next(&self) -> Completion {
        self.queue.wait(PATIENCE).unwrap()
    }

    /// The next completion, which must be the success of `id`.
    #[track_caller]
    pub(crate) fn done(&self, id: u64) -> Completion {
        let completion = self.next();
        assert!(
            completion.id == id && completion.result.is_ok() && !completion.is_closed(),
            "wanted {id}: {completion:?}"
        );
        completion
    }

    /// The bytes that `id` read or received.
    #[track_caller]
    pub(crate) fn bytes(&self, id: u64) -> Vec<u8> {
        self.done(id).into_buffer().unwrap().to_vec()
    }

    #[track_caller]
    pub(crate) fn received(&self, id: u64) -> Received {
        match self.done(id).result {
            Ok(Outcome::Received(received)) => received,
            other => panic!("not a message: {other:?}"),
        }
    }

    /// Waits until the peer has placed all that was posted, and checks that nothing else completes.
    /// It must not follow a Read closely: siw may then answer it with the bytes of that one.
    #[track_caller]
    pub(crate) fn confirm(&self) {
        self.post(Work::confirm(u64::MAX)).unwrap();
        self.done(u64::MAX);
    }

    /// Checks that the peer ends the connection rather than place all that was posted.
    #[track_caller]
    pub(crate) fn assert_refused(&self) {
        if self.post(Work::confirm(u64::MAX)).is_ok() {
            let last = std::iter::repeat_with(|| self.next()).find(|it| it.id == u64::MAX);
            assert!(last.unwrap().result.is_err(), "the peer took it");
        }
    }

    pub(crate) fn region(&self, bytes: Vec<u8>) -> Exposed {
        self.expose(Buffer::from(bytes), Access::READ | Access::WRITE).unwrap()
    }

    #[track_caller]
    pub(crate) fn failure(&self) -> Error {
        let error = self.closed(PATIENCE).expect_err("it closed cleanly");
        assert!(!error.is_elapsed());
        error
    }
}

impl Deref for End {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

pub(crate) fn queue() -> CompletionQueue {
    CompletionQueue::new().unwrap()
}

#[track_caller]
pub(crate) fn accept(listener: &Listener) -> Incoming {
    listener.accept_timeout(PATIENCE).unwrap()
}

/// Waits until `a` may send, and `b` has any RTR that is due.
#[track_caller]
pub(crate) fn await_startup(a: &Connection, b: &Connection) {
    a.established(PATIENCE).unwrap();
    if a.backend() == Backend::Tcp {
        b.established(PATIENCE).unwrap();
    }
}

/// Bytes that differ with their position and with `seed`.
pub(crate) fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period: Vec<_> = (0..251_u8).map(|at| at.wrapping_mul(7).wrapping_add(seed)).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub(crate) fn contents(region: &Exposed<impl iwarp::Exposable>) -> Vec<u8> {
    let mut bytes = vec![0; region.remote().len as usize];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}
