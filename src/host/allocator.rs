//! The static build's allocator.
//!
//! zig's musl keeps freed memory for objects of the same size alone, so each kind of burst would add
//! its own peak to the program's size for good. dlmalloc reuses it for any, but seldom gives it back.
//! So small blocks are dlmalloc's, and large ones musl's, which maps and unmaps each.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};

use dlmalloc::GlobalDlmalloc;

const LARGE_BYTES: usize = 64 << 10;

struct BySize;

#[global_allocator]
static ALLOCATOR: BySize = BySize;

fn owner(size: usize) -> &'static dyn GlobalAlloc {
    match size < LARGE_BYTES {
        true => &GlobalDlmalloc,
        false => &System,
    }
}

// SAFETY: every block is freed or resized by the allocator that made it, since its size chooses
// that, and callers must give the size that the block has.
unsafe impl GlobalAlloc for BySize {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe { owner(layout.size()).alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { owner(layout.size()).alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { owner(layout.size()).dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `size` makes a layout with this alignment. A new block
        // cannot overlap the old, and both hold the bytes that are copied.
        unsafe {
            if (layout.size() < LARGE_BYTES) == (size < LARGE_BYTES) {
                return owner(size).realloc(block, layout, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
