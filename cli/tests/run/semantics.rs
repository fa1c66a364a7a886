//! The cases of `c/`, which hold the library to the man pages, and what it says of each failure.

use crate::host::Host;

/// Runs a case, which must print one line for each of `lines`, with that text in it.
fn run(file: &str, case: &str, lines: &[&str]) {
    let host = Host::with_cases(file);
    let options = if case == "a_server_speaks_first" { "--rtr none" } else { "" };
    let output = host.start(&format!("{options} ./cases {case}")).succeed().output;
    assert_eq!(output.lines().count(), lines.len(), "{output}");
    for text in lines {
        assert!(
            output.lines().any(|it| it.starts_with("iwarp[") && it.contains(text)),
            "{text}: {output}"
        );
    }
    if !lines.is_empty() && options.is_empty() {
        assert_eq!(host.start(&format!("--quiet ./cases {case}")).succeed().output, "");
    }
}

macro_rules! cases {
    ($($file:ident { $($case:ident $(: $($line:literal),*)?;)* })*) => {$($(
        #[test]
        #[ignore = "needs root, libibverbs-dev and librdmacm-dev"]
        fn $case() {
            run(stringify!($file), stringify!($case), &[$($($line),*)?]);
        }
    )*)*};
}

cases! {
    operations {
        each_operation_moves_its_data;
        the_extended_interface_posts_all_or_nothing;
        a_window_opens_and_closes: "the protection domain has no such key", "refused a Read";
        a_shared_queue_serves_and_warns;
        an_event_comes_once_for_each_request;
        posted_memory_may_change;
    }
    checks {
        objects_in_use_stay;
        states_and_arguments_are_checked;
        a_full_queue_refuses;
        a_completion_queue_overruns: "overran";
        a_bad_lkey_fails_in_its_turn: "Send of 8 bytes";
        a_write_beyond_its_region: "covers only", "refused a Write";
        a_read_without_the_right: "lacks IBV_ACCESS_REMOTE_READ", "refused a Read of 8 bytes";
        a_shared_region_cannot_be_invalidated: "not for this queue pair alone", "refused a Send";
        a_deregistered_rkey: "the region was deregistered", "refused a Read or an atomic";
        a_deregistered_receive: "deregistered while posted", "refused a Send";
        a_short_receive: "too long for its receive buffer of 4 bytes", "refused a Send";
        no_receive: "no receive was posted for 1 s", "the peer had no receive posted";
    }
    process {
        a_rejection_carries_data;
        a_close_flushes_in_silence;
        completed_work_outlives_an_exit;
        waits_end_for_signals_and_cancellation;
        a_child_starts_afresh;
        a_server_speaks_first: "--policy early";
    }
}
