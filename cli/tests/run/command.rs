//! What `iwarp run` and `iwarp env` do around the library. These need no RDMA program.

use std::{
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
    path::Path,
    process::{Command, Output},
};

fn iwarp(home: &Path, arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_iwarp"));
    command.args(arguments).current_dir(home).env("HOME", home).env("TMPDIR", home);
    command.env_remove("XDG_CACHE_HOME").env_remove("XDG_RUNTIME_DIR").output().unwrap()
}

fn shell(dir: &Path, script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).current_dir(dir).status().unwrap().success());
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[test]
fn the_status_and_the_signal_are_the_programs_own() {
    let home = tempfile::tempdir().unwrap();
    let run = |script| iwarp(home.path(), &["run", "--", "sh", "-c", script]);
    assert_eq!(run("exit 42").status.code(), Some(42));
    assert_eq!(run("kill -PIPE $$").status.signal(), Some(13));
}

#[test]
fn the_library_is_loaded_and_starts_nothing() {
    let home = tempfile::tempdir().unwrap();
    let script = "grep -c librdmacm /proc/$$/maps; ls /proc/$$/task | wc -l";
    let output = iwarp(home.path(), &["run", "--stats", "stats", "sh", "-c", script]);
    assert_eq!(text(&output.stderr), "");
    let counts: Vec<u32> = text(&output.stdout).lines().map(|it| it.parse().unwrap()).collect();
    assert!(counts[0] > 0 && counts[1] == 1, "{counts:?}");
    assert_eq!(fs::read(home.path().join("stats")).unwrap(), b"");
}

#[test]
fn a_program_that_we_cannot_reach_is_refused() {
    let home = tempfile::tempdir().unwrap();
    shell(home.path(), "echo 'void _start(void) {}' | cc -static -nostdlib -x c -o static -");
    shell(home.path(), "cp /bin/true setuid; chmod u+s setuid");
    for (program, code, says) in [
        ("./static", 126, "statically linked"),
        ("./setuid", 126, "is setuid"),
        ("absent", 127, "not found"),
    ] {
        let output = iwarp(home.path(), &["run", program]);
        assert_eq!(output.status.code(), Some(code));
        assert!(text(&output.stderr).contains(says), "{}", text(&output.stderr));
    }
}

#[test]
fn env_prints_what_run_sets() {
    let home = tempfile::tempdir().unwrap();
    let options = ["--policy", "early", "--markers", "--stats", "a file"];
    let printed = iwarp(home.path(), &[&["env"], &options[..]].concat()).stdout;
    let set = iwarp(home.path(), &[&["run"], &options[..], &["env"]].concat()).stdout;
    assert!(text(&printed).contains("IWARP_POLICY=early\n"));
    for line in text(&printed).lines() {
        assert!(text(&set).lines().any(|it| it == line), "{line}");
    }
    let commands = iwarp(home.path(), &[&["env", "--export"], &options[..]].concat()).stdout;
    shell(home.path(), &format!("{} sh -c 'test -f \"$IWARP_STATS\"'", text(&commands)));
}

#[test]
fn the_cache_is_repaired_and_one_that_others_can_change_is_passed_over() {
    let home = tempfile::tempdir().unwrap();
    let library = || {
        let printed = iwarp(home.path(), &["env"]).stdout;
        let line = text(&printed).lines().find_map(|it| it.strip_prefix("LD_PRELOAD=")).unwrap();
        line.split(':').next().unwrap().to_owned()
    };
    let first = library();
    fs::write(&first, "damaged").unwrap();
    assert!(fs::read(library()).unwrap().starts_with(b"\x7fELF"));
    let cache = home.path().join(".cache/iwarp");
    assert!(Path::new(&first).starts_with(&cache));
    fs::set_permissions(&cache, Permissions::from_mode(0o777)).unwrap();
    assert!(!Path::new(&library()).starts_with(&cache));
}
