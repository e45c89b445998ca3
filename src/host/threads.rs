//! Work that may block.

use std::any::Any;

type Outcome = Box<dyn Any + Send>;

/// Starts `work` at once, on a thread where a disk that hangs holds up nothing else.
pub fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> {
    // Boxed, since tokio compiles a whole task for each type of closure.
    let work: Box<dyn FnOnce() -> Outcome + Send> = Box::new(|| Box::new(work()));
    let task = tokio::task::spawn_blocking(work);
    async {
        match task.await {
            Ok(done) => *done.downcast().expect("it is what `work` returned"),
            // The runtime is stopping.
            Err(_) => std::future::pending().await,
        }
    }
}
