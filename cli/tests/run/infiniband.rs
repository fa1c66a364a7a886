//! The cases of `c/` that connect by GID and queue pair number. `siw_rxe.rs` runs them on a reference.

use crate::host::Host;

const ROCE: &[&str] = &["--device-type roce"];
const BOTH_FAMILIES: &[&str] = &["--device-type roce", "--device-type roce --address ::1"];
const BOTH_TYPES: &[&str] = &["--device-type roce", "--device-type iwarp"];
const WILDCARD_TOO: &[&str] = &[BOTH_TYPES[0], BOTH_TYPES[1], "--address 0.0.0.0"];

/// Runs a case with each of `options`. It must explain itself with each of `lines`, or else be silent.
fn run(file: &str, case: &str, options: &[&str], lines: &[&str]) {
    let host = Host::with_cases(file);
    for options in options {
        let end = host.start(&format!("{options} ./cases {case}")).succeed();
        let says =
            |text| end.output.lines().any(|it| it.starts_with("iwarp[") && it.contains(text));
        assert!(lines.iter().all(says), "{options}: {}", end.output);
        assert!(!lines.is_empty() || end.output.is_empty(), "{options}: {}", end.output);
    }
}

macro_rules! cases {
    ($($file:ident with $options:ident { $($case:ident $(: $($line:literal),*)?;)* })*) => {$($(
        #[test]
        #[ignore = "needs root, libibverbs-dev and librdmacm-dev"]
        fn $case() {
            run(stringify!($file), stringify!($case), $options, &[$($($line),*)?]);
        }
    )*)*};
}

cases! {
    datagrams with BOTH_FAMILIES {
        the_header_shows_the_way_back;
        each_kind_of_datagram_arrives;
    }
    datagrams with ROCE {
        a_datagram_that_cannot_be_taken_is_dropped: "Q_Key is 0x1234abce", "longer than the MTU";
        a_datagram_queue_pair_fails_and_is_used_again: "Send of 2 bytes";
        a_stranger_costs_a_datagram_queue_pair_nothing: "version 2", "the receive has 48";
        datagram_requests_are_checked;
    }
    infiniband with WILDCARD_TOO {
        completed_work_has_landed;
    }
    infiniband with BOTH_TYPES {
        posts_wait_for_the_peer_to_reach_rtr;
        a_queue_pair_connects_to_itself;
        a_queue_pair_is_reset_and_used_again;
        a_bad_rkey_fails_its_own_request: "no such key", "refused a Write", "refused a Read";
        a_bad_range_fails_its_own_request: "covers only", "refused a Write", "refused a Read";
        a_short_receive_fails_its_own_send: "63 bytes", "refused a Send";
        rnr_retries_run_out: "no receive";
        a_send_waits_as_long_as_rnr_retry_allows;
        a_waiting_send_leaves_the_other_direction_free;
        many_waiting_sends_leave_the_other_direction_free;
        a_huge_waiting_send_leaves_the_other_direction_free;
        a_write_stays_behind_a_waiting_send;
        immediate_data_takes_one_receive;
        a_peer_that_never_comes_exceeds_the_retries: "127.0.0.1";
        a_destroyed_peer_shows_only_to_a_sender: "127.0.0.1";
        the_last_wqe_event_leaves_the_shared_queue_whole;
        thousands_of_queue_pairs_connect;
        only_the_named_peer_is_let_in: "127.0.0.1";
        a_killed_peer_fails_the_work_that_waits: "127.0.0.1";
    }
}
