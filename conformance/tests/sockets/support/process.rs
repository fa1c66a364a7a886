//! A process for each test, and what that process holds.

use std::{
    alloc::System,
    env, fs, panic,
    process::{self, Command},
    ptr::NonNull,
    thread,
    time::Duration,
};

use iwarp::Buffer;
use nix::sys::{
    mman::{MapFlags, ProtFlags, mmap_anonymous, munmap},
    resource::{Resource, UsageWho, getrlimit, getrusage, setrlimit},
    time::TimeValLike,
};

use super::{PATIENCE, until};

/// An allocation beyond the cap aborts the process.
#[global_allocator]
pub(crate) static HEAP: cap::Cap<System> = cap::Cap::new(System, 64 << 20);

/// Runs the rest of the test in a process of its own, under a cap on memory and time. Any
/// arguments are a command to start that process with.
macro_rules! isolate {
    ($($wrapper:expr),*) => {
        if $crate::support::delegated(&[$($wrapper),*]) {
            return;
        }
    };
}

/// Runs this test in a child and gives `true`, unless this is that child.
pub(crate) fn delegated(wrapper: &[&str]) -> bool {
    const MARK: &str = "IWARP_TEST_ISOLATED";
    if env::var_os(MARK).is_some() {
        nix::unistd::alarm::set(4 * PATIENCE.as_secs() as u32);
        limit_descriptors(u64::MAX);
        // A panic on any thread fails the test, the library's helper included.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            _ = HEAP.set_limit(usize::MAX);
            report(panic);
            process::exit(101);
        }));
        return false;
    }
    let output = Command::new("env")
        .args(wrapper)
        .arg(env::current_exe().unwrap())
        .args(["--include-ignored", "--nocapture", "--exact"])
        .arg(thread::current().name().expect("a test's thread"))
        .env(MARK, "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{text}");
    assert!(output.status.success(), "{}", output.status);
    assert!(text.contains(" 1 passed"), "the test did not run");
    true
}

/// Sets how many descriptors the process may have, as far as it is allowed to.
pub(crate) fn limit_descriptors(count: u64) {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, count.min(hard), hard).unwrap();
}

pub(crate) fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The ids of the process's threads.
pub(crate) fn threads() -> Vec<i32> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let id = |task: fs::DirEntry| task.file_name().to_str()?.parse().ok();
    tasks.filter_map(id).collect()
}

/// Waits for a quarter of a second in which the process does not spin, and its threads wake no more
/// than `wakes` times.
pub(crate) fn await_rest(wakes: i64) {
    let usage = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
        let time = usage.user_time() + usage.system_time();
        (time.num_milliseconds(), usage.voluntary_context_switches())
    };
    until("the process rests", || {
        let before = usage();
        thread::sleep(Duration::from_millis(250));
        let after = usage();
        // This thread's own sleep is one.
        after.0 - before.0 <= 2 && after.1 - before.1 <= wakes + 1
    });
}

/// A buffer of zeros outside the heap, which takes up memory only where it is written.
#[allow(unsafe_code)]
pub(crate) fn sparse(len: usize) -> Buffer {
    struct Mapping(NonNull<[u8]>);
    // SAFETY: a mapping belongs to no thread.
    unsafe impl Send for Mapping {}
    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: the buffer drops its owner once no part of it is in use.
            unsafe { munmap(self.0.cast(), self.0.len()) }.unwrap();
        }
    }
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
    // SAFETY: a fresh anonymous mapping is initialised, stays in place, and has no other user.
    unsafe {
        let start = mmap_anonymous(None, len.try_into().unwrap(), access, flags).unwrap();
        let bytes = NonNull::slice_from_raw_parts(start.cast(), len);
        Buffer::from_foreign(bytes, Mapping(bytes))
    }
}
