//! Hub ids, against a server of the test's own.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use serde_json::json;
use tempfile::TempDir;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

type Files = Vec<(String, Vec<u8>)>;

/// Serves one repository, `acme/tiny`, to a command with an empty cache.
struct Hub {
    address: String,
    home: TempDir,
    server: Arc<Mutex<Server>>,
}

#[derive(Default)]
struct Server {
    requests: Vec<String>,
    /// What happens to each download of weights.
    fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// Half of the promised bytes come.
    BrokenOff,
    /// A page of errors comes in their place.
    Denied,
}

impl Hub {
    fn serve(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, server) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<_>>::default());
        let shared = Arc::clone(&server);
        thread::spawn(move || listener.incoming().for_each(|stream| answer(&stream.unwrap(), &files, &shared)));
        Self { address, home: tempfile::tempdir().unwrap(), server }
    }

    fn command(&self, words: &str) -> Command {
        let mut command = castiron(words);
        command.env_clear().env("HF_ENDPOINT", &self.address).env("HF_HOME", self.home.path());
        command
    }

    fn run(&self, model: &str) -> Command {
        let mut command = self.command(&format!("run {model} --device cpu --temp 0 -n 16"));
        command.arg(expected("chat")["prompt"].as_str().unwrap());
        command
    }

    fn assert_runs(&self, model: &str) {
        assert_eq!(json_lines(&mut self.run(model))[0]["tokens"], expected("chat")["tokens"]);
    }

    fn cached(&self, name: &str) -> PathBuf {
        self.home.path().join(format!("hub/models--acme--tiny/snapshots/{COMMIT}/{name}"))
    }

    fn take_requests(&self) -> String {
        std::mem::take(&mut self.server.lock().unwrap().requests).join("\n")
    }
}

fn answer(mut stream: &TcpStream, files: &Files, server: &Mutex<Server>) {
    let head: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return };
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=0-")).map(|last| last.parse().unwrap());
    let mut server = server.lock().unwrap();
    server.requests.push(range.map_or(request.clone(), |last| format!("{request} up to {last}")));
    let path = request.split([' ', '?']).nth(1).unwrap();
    let body = if path.starts_with("/api/models/acme/tiny/tree/") {
        let entry =
            |(name, bytes): &(_, Vec<u8>)| json!({"type": "file", "path": name, "size": bytes.len(), "oid": ""});
        Some(files.iter().map(entry).collect::<Value>().to_string().into_bytes())
    } else if path.starts_with("/api/models/acme/tiny") {
        let siblings: Value = files.iter().map(|(name, _)| json!({"rfilename": name})).collect();
        Some(json!({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).to_string().into_bytes())
    } else {
        let wanted = path.replace(COMMIT, "main");
        let file = files.iter().find(|(name, _)| wanted == format!("/acme/tiny/resolve/main/{name}"));
        file.map(|(_, bytes)| bytes[..range.map_or(bytes.len(), |last: usize| last + 1)].to_vec())
    };
    let fault = server.fault.filter(|_| request.starts_with("GET") && path.ends_with(".gguf"));
    if fault == Some(Fault::Denied) {
        return stream.write_all(b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\nThe link has expired").unwrap();
    }
    let status = if body.is_some() { "200 OK" } else { "404 Not Found" };
    let (body, tag) = (body.unwrap_or_default(), path.rsplit('/').next().unwrap());
    let headers = format!("Content-Length: {}\r\nETag: \"{tag}\"\r\nX-Repo-Commit: {COMMIT}", body.len());
    write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\n{headers}\r\n\r\n").unwrap();
    if !request.starts_with("HEAD") {
        // The command may have been killed.
        let _ = stream.write_all(&body[..body.len() / if fault.is_some() { 2 } else { 1 }]);
    }
}

fn gguf_files(names: &[&str]) -> Files {
    names.iter().map(|&name| (name.into(), fs::read(fixtures().join(MODEL)).unwrap())).collect()
}

fn folder_files(folder: &str) -> Files {
    let entries = fs::read_dir(fixtures().join(folder)).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn tokenize_fetches_no_weights_and_run_then_fetches_every_shard() {
    let hub = Hub::serve([folder_files("llama-spm/hf"), gguf_files(&["consolidated.safetensors"])].concat());
    let ids = text::ids(&mut castiron("tokenize llama-spm/hf iron"));
    assert_eq!(text::ids(&mut hub.command("tokenize acme/tiny iron")), ids);
    assert!(!hub.take_requests().contains(".safetensors "));
    assert_eq!(text::ids(hub.command("tokenize acme/tiny iron").env("HF_HUB_OFFLINE", "1")), ids);

    let tokens = |command: &mut Command| {
        json_lines(command.args("iron --device cpu --temp 0 -n 4".split(' ')))[0]["tokens"].take()
    };
    let wanted = tokens(&mut castiron("run llama-spm/hf"));
    assert_eq!(tokens(&mut hub.command("run acme/tiny")), wanted);
    assert!(!hub.take_requests().contains("consolidated"));

    fs::remove_file(hub.cached("model-00002-of-00002.safetensors")).unwrap();
    assert_eq!(tokens(&mut hub.command("run acme/tiny")), wanted);
}

#[test]
fn tokenize_reads_only_the_start_of_a_gguf_file() {
    let mut files = gguf_files(&["tiny-Q8_0.gguf"]);
    files[0].1.resize(20 << 20, 0);
    let hub = Hub::serve(files);
    assert_eq!(text::ids(&mut hub.command("tokenize acme/tiny <|im_end|>")), json!([315, 318]));
    let requests = hub.take_requests();
    let fetches = Vec::from_iter(requests.lines().filter(|line| line.starts_with("GET /acme/")));
    assert!(matches!(fetches[..], [only] if only.ends_with(&format!("up to {}", (16 << 20) - 1))), "{requests}");
    hub.assert_runs("acme/tiny");
}

#[test]
fn only_the_named_type_is_fetched_and_only_once() {
    let hub = Hub::serve(gguf_files(&["tiny-Q4_K_M.gguf", "Q8_0/tiny-Q8_0.gguf"]));
    hub.assert_runs("acme/tiny:q8_0");
    assert!(!hub.take_requests().contains("Q4_K_M"));
    assert!(hub.cached("Q8_0/tiny-Q8_0.gguf").exists());
    hub.assert_runs("acme/tiny:Q8_0");
    assert_eq!(hub.take_requests(), "");
    hub.assert_runs("acme/tiny");
    assert!(hub.take_requests().contains("Q4_K_M"));
}

#[test]
fn with_no_type_a_folder_or_a_sole_gguf_file_is_taken() {
    Hub::serve(folder_files("llama/hf")).assert_runs("acme/tiny");
    Hub::serve(gguf_files(&["tiny-Q8_0.gguf"])).assert_runs("acme/tiny");
}

#[test]
fn what_the_hub_lacks_is_named() {
    let hub = Hub::serve(gguf_files(&["tiny-Q8_0.gguf"]));
    refuse(hub.run("acme/tiny").env("HF_HUB_OFFLINE", "1"), &["acme/tiny", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.take_requests(), "");
    refuse(&mut hub.run("acme/tiny:Q2_K"), &["Q2_K", "tiny-Q8_0"]);
    refuse(&mut hub.run("acme/absent"), &["acme/absent", "no such"]);
}

#[cfg(unix)]
#[test]
fn a_download_that_goes_wrong_leaves_no_file_and_harms_none() {
    let hub = Hub::serve(gguf_files(&["tiny-Q8_0.gguf", "tiny-Q4_0.gguf"]));
    hub.assert_runs("acme/tiny:Q8_0");
    let assert_unchanged = || {
        assert!(!hub.cached("tiny-Q4_0.gguf").exists());
        refuse(hub.run("acme/tiny:Q4_0").env("HF_HUB_OFFLINE", "1"), &["not in the Hugging Face cache"]);
        succeed(hub.run("acme/tiny:Q8_0").env("HF_HUB_OFFLINE", "1"));
    };
    // A limit on the size of files kills a process in the middle of a write, or else fails that as a full disk would.
    let with_little_room = |first: &str| {
        let (run, mut shell) = (hub.run("acme/tiny:Q4_0"), Command::new("/bin/sh"));
        shell.env_clear().envs(run.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.args(["-c", &format!(r#"{first} ulimit -c 0; ulimit -f 50; exec "$0" "$@""#)]);
        shell.arg(run.get_program()).args(run.get_args());
        shell
    };
    assert_eq!(with_little_room("").output().unwrap().status.code(), None);
    assert_unchanged();
    refuse(&mut with_little_room("trap '' XFSZ;"), &["acme/tiny", "make room"]);
    assert_unchanged();
    for fault in [Fault::BrokenOff, Fault::Denied] {
        hub.server.lock().unwrap().fault = Some(fault);
        refuse(&mut hub.run("acme/tiny:Q4_0"), &["acme/tiny", "the hub did not"]);
        assert_unchanged();
    }
    hub.server.lock().unwrap().fault = None;
    hub.assert_runs("acme/tiny:Q4_0");
}

#[test]
fn a_cached_file_that_is_cut_short_is_fetched_again() {
    let hub = Hub::serve(gguf_files(&["tiny-Q8_0.gguf"]));
    hub.assert_runs("acme/tiny");
    fs::File::options().write(true).open(hub.cached("tiny-Q8_0.gguf")).unwrap().set_len(50_000).unwrap();
    hub.assert_runs("acme/tiny");
}
