//! A row of cells over a time whose length is not known in advance.

/// About one cell to a pixel.
const MAX_CELLS: usize = 900;
const FIRST_WIDTH: f64 = 0.01;

/// Merging keeps the worst, so that one bad second still shows in two weeks.
pub trait Cell: Copy + Default {
    fn merge(self, other: Self) -> Self;
}

/// When time outgrows it, neighbours merge and every cell is twice as wide.
#[derive(Clone)]
pub struct Strip<T> {
    cells: Vec<T>,
    width: f64,
}

impl<T> Default for Strip<T> {
    fn default() -> Self {
        Self { cells: Vec::new(), width: FIRST_WIDTH }
    }
}

impl<T: Cell> Strip<T> {
    pub fn add(&mut self, at: f64, value: T) {
        self.paint(at, at, value);
    }

    pub fn paint(&mut self, from: f64, to: f64, value: T) {
        while to >= self.width * MAX_CELLS as f64 {
            self.cells = self.cells.chunks(2).map(|pair| pair.iter().copied().fold(T::default(), T::merge)).collect();
            self.width *= 2.0;
        }
        let first = (from / self.width) as usize;
        let last = (to / self.width) as usize;
        if self.cells.len() <= last {
            self.cells.resize(last + 1, T::default());
        }
        for cell in &mut self.cells[first.min(last)..=last] {
            *cell = cell.merge(value);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    /// Each cell, with the seconds at which it starts and ends.
    pub fn cells(&self) -> impl Iterator<Item = (f64, f64, T)> {
        self.cells.iter().enumerate().map(|(i, cell)| (i as f64 * self.width, (i + 1) as f64 * self.width, *cell))
    }

    /// The spans of time in which `key` has one value.
    pub fn runs<K: PartialEq>(&self, key: impl Fn(T) -> Option<K>) -> Vec<(f64, f64, K)> {
        let mut runs: Vec<(f64, f64, K)> = Vec::new();
        for (from, to, key) in self.cells().filter_map(|(from, to, cell)| Some((from, to, key(cell)?))) {
            match runs.last_mut() {
                Some(run) if run.1 == from && run.2 == key => run.1 = to,
                _ => runs.push((from, to, key)),
            }
        }
        runs
    }
}
