//! A TCP relay that stands in for a node's uplink, and fails as uplinks do.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::ports::free_address;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap()
});

/// A slow link. Each direction has one deep queue for all connections, as a modem has.
#[derive(Clone, Copy)]
pub struct Shape {
    pub round_trip: Duration,
    pub bits_per_second: u32,
}

impl Shape {
    /// A good mobile link, as far as its round trip goes.
    pub const MOBILE: Self = Self::delay(100);

    /// A round trip, and no limit on the rate.
    pub const fn delay(round_trip_ms: u64) -> Self {
        Self {
            round_trip: Duration::from_millis(round_trip_ms),
            bits_per_second: u32::MAX,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct State {
    /// Connections made in an earlier epoch are black-holed for good.
    epoch: u32,
    holds_new: bool,
    shape: Option<Shape>,
}

#[derive(Default)]
struct Direction {
    bytes: AtomicU64,
    busy_until: Mutex<Option<Instant>>,
}

struct Wire {
    target: SocketAddr,
    state: watch::Sender<State>,
    up: Direction,
    down: Direction,
}

pub struct Link {
    pub address: SocketAddr,
    wire: Arc<Wire>,
    listener: Mutex<Option<JoinHandle<()>>>,
}

impl Link {
    pub fn to(target: SocketAddr) -> Self {
        let (state, up, down) = Default::default();
        let wire = Arc::new(Wire {
            target,
            state,
            up,
            down,
        });
        let link = Self {
            address: free_address(),
            wire,
            listener: Mutex::default(),
        };
        link.heal();
        link
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// Resets every connection and refuses new ones.
    pub fn reset(&self) {
        self.black_hole_established();
        if let Some(listener) = self.listener.lock().unwrap().take() {
            listener.abort();
            RUNTIME.block_on(listener).unwrap_err();
        }
    }

    /// Silently drops what established connections send, as a NAT that has forgotten them does.
    pub fn black_hole_established(&self) {
        self.wire.state.send_modify(|state| state.epoch += 1);
    }

    /// The same, and new connections hear nothing until the link heals.
    pub fn black_hole(&self) {
        self.wire.state.send_modify(|state| state.holds_new = true);
        self.black_hole_established();
    }

    pub fn heal(&self) {
        self.wire.state.send_modify(|state| state.holds_new = false);
        self.listener.lock().unwrap().get_or_insert_with(|| {
            let listener = RUNTIME.block_on(TcpListener::bind(self.address)).unwrap();
            RUNTIME.spawn(accept(listener, self.wire.clone()))
        });
    }

    pub fn shape(&self, shape: Option<Shape>) {
        self.wire.state.send_modify(|state| state.shape = shape);
    }

    /// How many connections it carries now.
    pub fn connections(&self) -> usize {
        self.wire.state.receiver_count()
    }

    /// Bytes delivered towards the server.
    pub fn bytes_up(&self) -> u64 {
        self.wire.up.bytes.load(Ordering::Relaxed)
    }

    /// Bytes delivered towards the node.
    pub fn bytes_down(&self) -> u64 {
        self.wire.down.bytes.load(Ordering::Relaxed)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.reset();
    }
}

async fn accept(listener: TcpListener, wire: Arc<Wire>) {
    let mut connections = JoinSet::new();
    loop {
        let (near, _) = listener.accept().await.unwrap();
        connections.spawn(relay(near, wire.clone()));
        while connections.try_join_next().is_some() {}
    }
}

async fn relay(mut near: TcpStream, wire: Arc<Wire>) -> io::Result<()> {
    near.set_nodelay(true)?;
    near.set_zero_linger()?;
    let mut states = wire.state.subscribe();
    // An attempt that was given up in a black hole never reaches the server.
    let born = tokio::select! {
        biased;
        state = states.wait_for(|state| !state.holds_new) => *state.unwrap(),
        closed = closed(&near) => return closed,
    };
    if let Some(shape) = born.shape {
        sleep(shape.round_trip).await; // TCP's own handshake
    }
    let mut far = TcpStream::connect(wire.target).await?;
    far.set_nodelay(true)?;
    let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
    let both = async {
        tokio::try_join!(
            carry(near_in, far_out, &wire, &wire.up),
            carry(far_in, near_out, &wire, &wire.down)
        )
    };
    let forgotten = async {
        states
            .wait_for(|state| state.epoch != born.epoch)
            .await
            .is_ok()
    };
    tokio::select! {
        biased;
        _ = forgotten => pending().await,
        result = both => result.map(drop),
    }
}

/// Returns once the other end has closed it, and leaves what that has sent unread.
async fn closed(stream: &TcpStream) -> io::Result<()> {
    while !stream.ready(Interest::READABLE).await?.is_read_closed() {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    wire: &Wire,
    way: &Direction,
) -> io::Result<()> {
    // On a shaped link, 256 packets: about 45 s of queue at 64 kbit/s.
    let (queue, mut packets) = mpsc::channel(256);
    let enqueue = async move {
        let mut buffer = vec![0; 4096];
        while let count @ 1.. = from.read(&mut buffer).await? {
            let shape = wire.state.borrow().shape;
            for packet in buffer[..count].chunks(shape.map_or(count, |_| 1400)) {
                let arrival = shape.map(|shape| way.transmit(packet.len(), shape));
                queue
                    .send((arrival, packet.to_vec()))
                    .await
                    .map_err(io::Error::other)?;
            }
        }
        Ok(())
    };
    let deliver = async {
        while let Some((arrival, packet)) = packets.recv().await {
            if let Some(arrival) = arrival {
                sleep_until(arrival).await;
            }
            to.write_all(&packet).await?;
            way.bytes.fetch_add(packet.len() as u64, Ordering::Relaxed);
        }
        to.shutdown().await
    };
    tokio::try_join!(enqueue, deliver).map(drop)
}

impl Direction {
    /// Queues a packet behind those of every connection, and says when it arrives.
    fn transmit(&self, length: usize, shape: Shape) -> Instant {
        let mut busy_until = self.busy_until.lock().unwrap();
        let start = busy_until.unwrap_or_else(Instant::now).max(Instant::now());
        let sent = start + Duration::from_secs(length as u64 * 8) / shape.bits_per_second;
        *busy_until = Some(sent);
        sent + shape.round_trip / 2
    }
}
