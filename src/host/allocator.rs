//! The static build's allocator.
//!
//! zig's musl keeps freed memory for objects of the same size alone, so each kind of burst would add
//! its own peak to the program's size for good. dlmalloc reuses it for any. So small blocks are
//! dlmalloc's, and large ones musl's, which maps and unmaps each.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dlmalloc::Dlmalloc;
use nix::libc;

const LARGE_BYTES: usize = 64 << 10;
/// Less than this is not worth giving back.
const SLACK_BYTES: usize = 128 << 10;
const WORD: usize = size_of::<usize>();

/// Its lock is the standard library's, since parking_lot's allocates.
pub struct Allocator(Mutex<Heap>);

struct Heap {
    blocks: Dlmalloc<Pages>,
    used: usize,
    /// The most that was used since the last trim.
    peak: usize,
}

/// dlmalloc's source of memory, which it keeps for good. [`Allocator::trim`] empties the pages.
struct Pages {
    closed: bool,
}

#[cfg(not(test))]
#[global_allocator]
pub static ALLOCATOR: Allocator = Allocator::new();

fn page_size() -> usize {
    // SAFETY: it only reads a constant of the system's.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

// SAFETY: what `alloc` returns is a new, zeroed mapping of the size that it says, and stays mapped.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        if self.closed {
            return (null_mut(), 0, 0);
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_ANONYMOUS | libc::MAP_PRIVATE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        match unsafe { libc::mmap(null_mut(), size, access, kind, -1, 0) } {
            libc::MAP_FAILED => (null_mut(), 0, 0),
            start => (start.cast(), size, 0),
        }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }

    fn can_release_part(&self, _: u32) -> bool {
        false
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        page_size()
    }
}

impl Allocator {
    const fn new() -> Self {
        Self(Mutex::new(Heap {
            blocks: Dlmalloc::new_with_allocator(Pages { closed: false }),
            used: 0,
            peak: 0,
        }))
    }

    fn heap(&self) -> MutexGuard<'_, Heap> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the kernel the free pages between the blocks. dlmalloc does not tell where those are,
    /// so all its free space is allocated, largest first, emptied, and freed again.
    pub fn trim(&self) {
        let (mut heap, page) = (self.heap(), page_size());
        if heap.peak < heap.used + SLACK_BYTES {
            return;
        }
        heap.peak = heap.used;
        heap.blocks.allocator_mut().closed = true;
        // Each block begins with the address of the one before.
        let (mut last, mut size): (*mut u8, usize) = (null_mut(), 64 << 20);
        // SAFETY: only blocks that have just been allocated are written or emptied, within their
        // bounds and past their first word when emptied. Each is freed once.
        unsafe {
            while size > page {
                let block = heap.blocks.c_malloc(size);
                if block.is_null() {
                    size -= size / 8;
                    continue;
                }
                block.cast::<*mut u8>().write(last);
                last = block;
                let start = (block.addr() + WORD).next_multiple_of(page);
                let length = (block.addr() + size).saturating_sub(start) / page * page;
                libc::madvise(block.with_addr(start).cast(), length, libc::MADV_DONTNEED);
            }
            while !last.is_null() {
                let block = last;
                last = block.cast::<*mut u8>().read();
                heap.blocks.c_free(block);
            }
        }
        heap.blocks.allocator_mut().closed = false;
    }
}

impl Heap {
    fn count(&mut self, freed: usize, taken: usize) {
        self.used = self.used - freed + taken;
        self.peak = self.peak.max(self.used);
    }
}

// SAFETY: every block is freed or resized by the allocator that made it, since its size chooses
// that, and callers must give the size that the block has.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            if layout.size() >= LARGE_BYTES {
                return System.alloc(layout);
            }
            let mut heap = self.heap();
            heap.count(0, layout.size());
            heap.blocks.malloc(layout.size(), layout.align())
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above. A new block holds the bytes that are zeroed.
        unsafe {
            if layout.size() >= LARGE_BYTES {
                return System.alloc_zeroed(layout);
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            if layout.size() >= LARGE_BYTES {
                return System.dealloc(block, layout);
            }
            let mut heap = self.heap();
            heap.count(layout.size(), 0);
            heap.blocks.free(block, layout.size(), layout.align())
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `size` makes a layout with this alignment. A new block
        // cannot overlap the old, and both hold the bytes that are copied.
        unsafe {
            match (layout.size() >= LARGE_BYTES, size >= LARGE_BYTES) {
                (true, true) => System.realloc(block, layout, size),
                (false, false) => {
                    let mut heap = self.heap();
                    heap.count(layout.size(), size);
                    (heap.blocks).realloc(block, layout.size(), layout.align(), size)
                }
                _ => {
                    let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, layout.size().min(size));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_resident(address: *mut u8) -> bool {
        let (page, mut state) = (address.map_addr(|at| at / page_size() * page_size()), 0);
        // SAFETY: it writes one byte for the one page.
        assert_eq!(unsafe { libc::mincore(page.cast(), 1, &mut state) }, 0);
        state & 1 == 1
    }

    #[test]
    fn a_trim_gives_back_free_pages_and_leaves_every_block_as_it_was() {
        let (allocator, mut random) = (Allocator::new(), fastrand::Rng::with_seed(1));
        let mut live = Vec::new();
        for _ in 0..10 {
            let make = |_| {
                let size = random.usize(1..LARGE_BYTES) >> random.u8(..8) | 1;
                let layout = Layout::from_size_align(size, 1 << random.u8(..7)).unwrap();
                let fill = random.u8(1..);
                // SAFETY: the size is not zero, and the block has it.
                unsafe {
                    let block = allocator.alloc(layout);
                    block.write_bytes(fill, size);
                    (block, layout, fill)
                }
            };
            let mut burst: Vec<_> = (0..500).map(make).collect();
            live.extend((0..5).map(|_| burst.swap_remove(random.usize(..400))));
            for &(block, layout, _) in &burst {
                // SAFETY: it was made with this layout.
                unsafe { allocator.dealloc(block, layout) };
            }
            allocator.trim();
            let kept = burst.iter().filter(|(block, ..)| is_resident(*block));
            assert!(kept.count() < burst.len() / 2);
            for &(block, layout, fill) in &live {
                // SAFETY: it is still allocated, and was filled.
                let bytes = unsafe { std::slice::from_raw_parts(block, layout.size()) };
                assert!(bytes.iter().all(|&byte| byte == fill));
            }
        }
    }
}
