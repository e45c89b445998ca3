//! Work that may block.

/// Starts `work` at once, on a thread where a disk that hangs holds up nothing else.
pub fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> {
    let task = tokio::task::spawn_blocking(work);
    async {
        match task.await {
            Ok(done) => done,
            // The runtime is stopping.
            Err(_) => std::future::pending().await,
        }
    }
}
