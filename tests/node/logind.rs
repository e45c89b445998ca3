//! The system bus with logind on it, as far as kubelet's graceful shutdown uses them.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::harness::lab::Lab;
use crate::harness::wait::eventually;

pub const SETTINGS: [(&str, &str); 2] = [
    ("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/var/lib/bus"),
    ("LAB_SHUTDOWN", "15s"),
];
const METHOD_RETURN: u8 = 2;
const SIGNAL: u8 = 4;

pub struct Logind {
    /// The connection on which kubelet last subscribed.
    subscriber: Arc<Mutex<Option<UnixStream>>>,
}

impl Logind {
    /// Before the node's first boot.
    pub fn start(lab: &Lab) -> Self {
        let directory = lab.dir.join("node/lib");
        fs::create_dir_all(&directory).unwrap();
        let listener = UnixListener::bind(directory.join("bus")).unwrap();
        let subscriber = Arc::new(Mutex::new(None));
        let shared = subscriber.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || serve(stream, &shared));
            }
        });
        Self { subscriber }
    }

    /// Returns once kubelet has ended its pods.
    pub fn shut_down(&self, lab: &Lab) {
        let done = || {
            lab.log("kubelet")
                .matches("completed processing shutdown event")
                .count()
        };
        let before = done();
        self.prepare_for_shutdown(true);
        eventually("kubelet has ended its pods", || done() > before);
    }

    pub fn cancel(&self) {
        self.prepare_for_shutdown(false);
    }

    fn prepare_for_shutdown(&self, begins: bool) {
        let fields = [
            field(1, b'o', &string("/org/freedesktop/login1")),
            field(2, b's', &string("org.freedesktop.login1.Manager")),
            field(3, b's', &string("PrepareForShutdown")),
        ];
        let signal = message(SIGNAL, &fields, "b", &u32::from(begins).to_le_bytes());
        let mut subscriber = self.subscriber.lock().unwrap();
        subscriber.as_mut().unwrap().write_all(&signal).unwrap();
    }
}

fn serve(mut stream: UnixStream, subscriber: &Mutex<Option<UnixStream>>) -> io::Result<()> {
    let mut input = BufReader::new(stream.try_clone()?);
    for line in (&mut input).lines() {
        match line?.trim_matches('\0') {
            "AUTH" => stream.write_all(b"REJECTED EXTERNAL\r\n")?,
            "NEGOTIATE_UNIX_FD" => stream.write_all(b"AGREE_UNIX_FD\r\n")?,
            "BEGIN" => break,
            _ => write!(stream, "OK {:032}\r\n", 0)?,
        }
    }
    loop {
        let mut head = [0; 16];
        input.read_exact(&mut head)?;
        let length = |at: usize| u32::from_le_bytes(head[at..at + 4].try_into().unwrap()) as usize;
        let mut rest = vec![0; length(12).next_multiple_of(8) + length(4)];
        input.read_exact(&mut rest)?;
        let says = |text: &str| String::from_utf8_lossy(&rest).contains(text);
        let (signature, body) = if says("Hello") {
            ("s", string(":1.1"))
        } else if says("InhibitDelayMaxUSec") {
            (
                "v",
                [*b"\x01t\0\0\0\0\0\0", 60_000_000_u64.to_le_bytes()].concat(),
            )
        } else if says("Inhibit") {
            // kubelet closes this descriptor, so it is one that kubelet cannot have.
            ("u", i32::MAX.to_le_bytes().into())
        } else {
            ("", Vec::new())
        };
        stream.write_all(&message(
            METHOD_RETURN,
            &[field(5, b'u', &head[8..12])],
            signature,
            &body,
        ))?;
        if says("PrepareForShutdown") {
            *subscriber.lock().unwrap() = Some(stream.try_clone()?);
        }
    }
}

fn message(kind: u8, fields: &[Vec<u8>], signature: &str, body: &[u8]) -> Vec<u8> {
    let signature = field(
        8,
        b'g',
        &[&[signature.len() as u8], signature.as_bytes(), &[0]].concat(),
    );
    let aligned = |field: &Vec<u8>| {
        [
            field,
            &[0; 8][..field.len().next_multiple_of(8) - field.len()],
        ]
        .concat()
    };
    let fields = Vec::from_iter(fields.iter().flat_map(aligned));
    let numbers =
        [body.len(), 1, fields.len() + signature.len()].map(|it| (it as u32).to_le_bytes());
    [
        &[b'l', kind, 0, 1],
        &numbers.concat()[..],
        &fields,
        &aligned(&signature),
        body,
    ]
    .concat()
}

fn field(code: u8, kind: u8, value: &[u8]) -> Vec<u8> {
    [&[code, 1, kind, 0], value].concat()
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_le_bytes(), text.as_bytes(), &[0]].concat()
}
