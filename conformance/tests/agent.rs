//! The suite against servers that are no agent, and against agents that lie. A true agent needs a
//! device, so its tests are the command's, and the lab's.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::Duration,
};

use iwarp_conformance::{
    agent::protocol::{Answer, Response},
    suite::{self, Case, Options, Target, Verdict},
};

#[test]
fn a_server_that_is_no_agent_is_sent_nothing() {
    let (sender, heard) = mpsc::channel();
    let address = serve(move |mut stream| {
        stream.write_all(b"220 ready now").unwrap();
        sender.send(std::io::read_to_string(stream).unwrap()).unwrap();
    });
    assert_eq!(refusal(address), "the peer is not `iwarp agent`");
    assert_eq!(heard.recv().unwrap(), "");
}

#[test]
fn another_version_is_named() {
    let address = serve(|mut stream| stream.write_all(b"iwarp agent \x07").unwrap());
    assert!(refusal(address).starts_with("`iwarp agent` speaks version 7"));
}

#[test]
fn a_response_of_any_length_is_not_waited_for() {
    let address = agent(vec![0xff; 4]);
    assert!(refusal(address).ends_with("a message of 4294967295 bytes is too long"));
}

#[test]
fn what_an_agent_says_is_escaped_and_cut_short() {
    let text = format!("\x1b[2J\n{}", "x".repeat(100_000));
    let shown = format!("\\u{{1b}}[2J\\n{}", "x".repeat(195));
    assert_eq!(refusal(agent(frame(Err(text.clone())))), format!("the agent says: {shown}"));

    let target = Target::agent(&[agent(frame(Ok(Answer::Device(text))))], TIMEOUT).unwrap();
    assert_eq!(suite::run(&target, &[], &Options::default(), |_| ()).device, Some(shown));
}

#[test]
fn an_agent_that_answers_amiss_draws_no_verdict() {
    let address = agent(frame(Ok(Answer::Device("a device".into()))));
    let target = Target::agent(&[address], TIMEOUT).unwrap();
    let options = Options { timeout: TIMEOUT, ..Options::default() };
    let report = suite::run(&target, &Vec::from_iter(Case::all()), &options, |_| ());
    assert_eq!(report.count(Verdict::Inconclusive), Case::all().count());
    assert_eq!(report.lost.unwrap(), "the target cannot be reached: the agent named no port");
}

const TIMEOUT: Duration = Duration::from_secs(60);

fn refusal(address: SocketAddr) -> String {
    Target::agent(&[address], TIMEOUT).unwrap_err().to_string()
}

fn frame(response: Response) -> Vec<u8> {
    let body = postcard::to_stdvec(&response).unwrap();
    [&(body.len() as u32).to_be_bytes(), &body[..]].concat()
}

/// An agent whose answer to the first request is `bytes`, whatever that was.
fn agent(bytes: Vec<u8>) -> SocketAddr {
    serve(move |mut stream| {
        stream.write_all(&[b"iwarp agent \x01", &bytes[..]].concat()).unwrap();
        _ = stream.read_to_end(&mut Vec::new());
    })
}

fn serve(session: impl Fn(TcpStream) + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || listener.incoming().map(Result::unwrap).for_each(session));
    address
}
