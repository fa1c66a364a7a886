//! The pages that cite tests, cases and files must cite ones that exist.

use std::{collections::HashSet, fs, path::Path};

use iwarp_conformance::suite::{Case, ExpectedFailures};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[test]
fn rfc_notes_name_only_what_exists() {
    let notes = page("RFC-NOTES.md");
    assert_eq!(unknown_names(&notes), [""; 0]);
    assert!(names(&notes).count() > 100);
}

#[test]
fn a_name_that_does_not_exist_is_found() {
    let text =
        "`crc/checked` `crc/unchecked` `mulpdu` `names` `no_such_test` `mpa/src/` `mpa/x.rs`";
    assert_eq!(unknown_names(text), ["crc/unchecked", "names", "no_such_test", "mpa/x.rs"]);
}

#[test]
fn the_interop_page_explains_every_expected_failure() {
    let interop = page("docs/interop.md");
    let named: HashSet<_> = names(&interop).collect();
    let lists = ["siw", "siw-agent"].map(|it| page(&format!("conformance/{it}.expected-failures")));
    let expected: ExpectedFailures = lists.concat().parse().unwrap();
    for case in Case::all().filter(|&case| expected.contains(case)) {
        assert!(named.contains(case.topic()), "{case:?}");
    }
}

fn page(path: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// The code spans that are one word in lower case. Types and commands are not.
fn names(text: &str) -> impl Iterator<Item = &str> {
    let is_name = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_-/.".contains(c);
    let spans = text.split('`').skip(1).step_by(2);
    spans.filter(move |span| span.chars().all(is_name))
}

fn unknown_names(text: &str) -> Vec<&str> {
    let mut known: HashSet<_> = Case::all().map(|case| case.topic().to_owned()).collect();
    collect_tests(Path::new(ROOT), &mut known);
    let is_path = |name: &str| name.contains('/') && Path::new(ROOT).join(name).exists();
    names(text).filter(|&name| !known.contains(name) && !is_path(name)).collect()
}

/// Adds the name of each function under `dir` that follows a test attribute.
fn collect_tests(dir: &Path, tests: &mut HashSet<String>) {
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name());
        if entry.file_type().unwrap().is_dir() && name != "target" && name != ".git" {
            collect_tests(&path, tests);
        } else if path.extension().is_some_and(|it| it == "rs") {
            let source = fs::read_to_string(path).unwrap();
            let bodies = ["#[test]", "#[tokio::test"].map(|it| source.split(it).skip(1));
            let name = |body: &str| Some(body.split_once("fn ")?.1.split_once('(')?.0.to_owned());
            tests.extend(bodies.into_iter().flatten().filter_map(name));
        }
    }
}
