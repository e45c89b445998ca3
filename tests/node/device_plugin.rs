//! A device plugin with cameras, which speaks kubelet's protocol over gRPC.

use std::os::unix::net::UnixStream;

use tokio::net::UnixListener;
use tokio::runtime::Runtime;

use crate::grpc::{self, field};
use crate::harness::lab::Lab;
use crate::harness::wait::eventually;

const SOCKET: &str = "camera.sock";

/// It runs until the result is dropped.
pub fn start(lab: &Lab, cameras: usize) -> Runtime {
    let runtime = Runtime::new().unwrap();
    let directory = lab.dir.join("node/lib/kubelet/device-plugins");
    let kubelet = directory.join("kubelet.sock");
    // Before it listens, it deletes all sockets.
    eventually("kubelet listens", || UnixStream::connect(&kubelet).is_ok());
    let listener = runtime.block_on(async { UnixListener::bind(directory.join(SOCKET)).unwrap() });
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(grpc::serve(stream, move |method, _| {
                answer(method, cameras)
            }));
        }
    });
    let request = [
        field(1, "v1beta1"),
        field(2, SOCKET),
        field(3, "devices.test/camera"),
    ]
    .concat();

    eventually("the plugin registers", || {
        let call = grpc::call(&kubelet, "/v1beta1.Registration/Register", &request);
        runtime.block_on(call).is_some()
    });
    runtime
}

fn answer(method: &str, cameras: usize) -> Vec<u8> {
    let camera = |id: usize| field(1, [field(1, id.to_string()), field(2, "Healthy")].concat());
    match method {
        "ListAndWatch" => (0..cameras).flat_map(camera).collect(),
        "Allocate" => field(
            1,
            field(1, [field(1, "CAMERA"), field(2, "front")].concat()),
        ),
        _ => Vec::new(),
    }
}
