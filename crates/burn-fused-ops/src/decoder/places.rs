//! Where each row is on the device. A step runs the first few places, so live rows are kept there.

#[derive(Debug)]
pub struct Places {
    /// The row in each.
    rows: Vec<usize>,
}

impl Places {
    pub fn new(rows: usize) -> Self {
        Self { rows: (0..rows).collect() }
    }

    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// Brings the live rows within the first `size` places, and returns the rows that moved.
    pub fn gather(&mut self, size: usize, is_live: impl Fn(usize) -> bool) -> Vec<usize> {
        let (within, beyond) = self.rows.split_at_mut(size);
        let vacant = within.iter_mut().filter(|row| !is_live(**row));
        let mut moved = Vec::new();
        for (idle, live) in vacant.zip(beyond.iter_mut().filter(|row| is_live(**row))) {
            std::mem::swap(idle, live);
            moved.extend([*idle, *live]);
        }
        moved
    }

    /// The place of each row.
    pub fn of_rows(&self) -> Vec<usize> {
        let mut places = vec![0; self.rows.len()];
        self.rows.iter().enumerate().for_each(|(place, &row)| places[row] = place);
        places
    }
}
