//! The static build's allocator.
//!
//! zig's musl keeps freed memory for objects of the same size alone, so each kind of burst would add
//! its own peak to the program's size for good. dlmalloc reuses it for any. So only large blocks
//! are musl's, which maps and unmaps each.
//!
//! Small blocks have a heap of their own. Many of them last, and among passing buffers each would
//! keep a page from being given back.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dlmalloc::Dlmalloc;
use nix::libc;

const MEDIUM_BYTES: usize = 2 << 10;
const LARGE_BYTES: usize = 64 << 10;
/// Less than this is not worth giving back.
const SLACK_BYTES: usize = 64 << 10;
const WORD: usize = size_of::<usize>();

/// Its locks are the standard library's, since parking_lot's allocate.
pub struct Allocator {
    small: Mutex<Heap>,
    medium: Mutex<Heap>,
}

#[derive(PartialEq)]
enum Class {
    Small,
    Medium,
    Large,
}

struct Heap {
    blocks: Dlmalloc<Pages>,
    used: usize,
    /// The most that was used since the last trim.
    peak: usize,
}

/// dlmalloc's source of memory, which it keeps for good. [`Heap::trim`] empties the pages.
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
        Self {
            small: Mutex::new(Heap::new()),
            medium: Mutex::new(Heap::new()),
        }
    }

    /// The heap for blocks of that size. Large ones have none.
    fn heap(&self, size: usize) -> Option<MutexGuard<'_, Heap>> {
        let heap = match Class::of(size) {
            Class::Small => &self.small,
            Class::Medium => &self.medium,
            Class::Large => return None,
        };
        Some(heap.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Gives the kernel the free pages between the blocks.
    pub fn trim(&self) {
        for heap in [&self.small, &self.medium] {
            heap.lock().unwrap_or_else(PoisonError::into_inner).trim();
        }
    }
}

impl Class {
    fn of(size: usize) -> Self {
        match size {
            ..MEDIUM_BYTES => Self::Small,
            MEDIUM_BYTES..LARGE_BYTES => Self::Medium,
            LARGE_BYTES.. => Self::Large,
        }
    }
}

impl Heap {
    const fn new() -> Self {
        Self {
            blocks: Dlmalloc::new_with_allocator(Pages { closed: false }),
            used: 0,
            peak: 0,
        }
    }

    fn count(&mut self, freed: usize, taken: usize) {
        self.used = self.used - freed + taken;
        self.peak = self.peak.max(self.used);
    }

    /// dlmalloc does not tell where its free pages are, so all its free space is allocated, largest
    /// first, emptied, and freed again.
    fn trim(&mut self) {
        if self.peak < self.used + SLACK_BYTES {
            return;
        }
        self.peak = self.used;
        self.blocks.allocator_mut().closed = true;
        let page = page_size();
        // Each block begins with the address of the one before.
        let (mut last, mut size): (*mut u8, usize) = (null_mut(), 64 << 20);
        // SAFETY: only blocks that have just been allocated are written or emptied, within their
        // bounds and past their first word when emptied. Each is freed once.
        unsafe {
            while size > page {
                let block = self.blocks.c_malloc(size);
                if block.is_null() {
                    // In small steps, since every split of a gap dirties a page.
                    size -= size / 32;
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
                self.blocks.c_free(block);
            }
        }
        self.blocks.allocator_mut().closed = false;
    }
}

// SAFETY: every block is freed or resized by the allocator that made it, since its size chooses
// that, and callers must give the size that the block has.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            let Some(mut heap) = self.heap(layout.size()) else {
                return System.alloc(layout);
            };
            heap.count(0, layout.size());
            heap.blocks.malloc(layout.size(), layout.align())
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above. A new block holds the bytes that are zeroed.
        unsafe {
            if Class::of(layout.size()) == Class::Large {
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
            let Some(mut heap) = self.heap(layout.size()) else {
                return System.dealloc(block, layout);
            };
            heap.count(layout.size(), 0);
            heap.blocks.free(block, layout.size(), layout.align())
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `size` makes a layout with this alignment. A new block
        // cannot overlap the old, and both hold the bytes that are copied.
        unsafe {
            if Class::of(size) != Class::of(layout.size()) {
                let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(block, layout.size().min(size));
                    self.dealloc(block, layout);
                }
                return moved;
            }
            let Some(mut heap) = self.heap(size) else {
                return System.realloc(block, layout, size);
            };
            heap.count(layout.size(), size);
            (heap.blocks).realloc(block, layout.size(), layout.align(), size)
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
    fn a_resized_block_keeps_its_bytes_from_any_class_to_any() {
        let allocator = Allocator::new();
        let sizes = [MEDIUM_BYTES, LARGE_BYTES].map(|edge| [edge / 2, edge - 1, edge, edge + 1]);
        for &from in sizes.as_flattened() {
            for &to in sizes.as_flattened() {
                let [old, new] = [from, to].map(|size| Layout::from_size_align(size, 32).unwrap());
                // SAFETY: the block is used within its size, and freed with its layout.
                unsafe {
                    let block = allocator.alloc(old);
                    block.write_bytes(7, from);
                    let block = allocator.realloc(block, old, to);
                    let bytes = std::slice::from_raw_parts(block, from.min(to));
                    assert!(bytes.iter().all(|&byte| byte == 7), "{from} to {to}");
                    assert_eq!(block.addr() % 32, 0);
                    allocator.dealloc(block, new);
                }
            }
        }
        for heap in [allocator.small, allocator.medium] {
            assert_eq!(heap.into_inner().unwrap().used, 0);
        }
    }

    #[test]
    fn small_blocks_do_not_keep_the_pages_of_buffers_made_between_them() {
        let allocator = Allocator::new();
        let (small, buffer) = (Layout::new::<[u8; 64]>(), Layout::new::<[u8; 4096]>());
        // SAFETY: each buffer is filled within its size, and freed with its layout.
        let buffers = unsafe {
            let buffers = [(); 200].map(|()| {
                allocator.alloc(small);
                allocator.alloc_zeroed(buffer)
            });
            for block in buffers {
                allocator.dealloc(block, buffer);
            }
            buffers
        };
        allocator.trim();
        assert!(buffers.into_iter().filter(|&it| is_resident(it)).count() < 50);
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
