//! An error and its causes, on one line.

/// Like `{error:#}`, but for a cause that the message before it has already given.
pub(crate) fn one_line(error: &anyhow::Error) -> String {
    error.chain().skip(1).map(ToString::to_string).fold(error.to_string(), |line, cause| {
        if line.ends_with(&cause) { line } else { format!("{line}: {cause}") }
    })
}

#[test]
fn a_cause_is_given_once() {
    let cause = std::io::Error::other("refused").into();
    let error = iwarp::Error::Io { action: "connecting".into(), cause };
    assert_eq!(one_line(&anyhow::Error::from(error).context("ping")), "ping: connecting: refused");
}
