//! Batch invariance. Within its scope an op takes the same plan for any rows, whatever was tuned, so a
//! row's sums always have the same order.

use std::cell::Cell;

thread_local! {
    static PLANNED_ROWS: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Within a [`scope`], the rows that every plan is chosen for. A tensor function reads it, or Flex, as only
/// they run on the caller's thread.
pub fn planned_rows() -> Option<usize> {
    PLANNED_ROWS.get()
}

/// Runs `work` with plans for `rows`, or without batch invariance.
pub fn scope<T>(rows: Option<usize>, work: impl FnOnce() -> T) -> T {
    let _restore = Restore(PLANNED_ROWS.replace(rows));
    work()
}

/// A decoder outlives its model's panic.
struct Restore(Option<usize>);

impl Drop for Restore {
    fn drop(&mut self) {
        PLANNED_ROWS.set(self.0);
    }
}
