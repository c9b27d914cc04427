//! Where the work between a mixture's launches lies in scratch memory.

use crate::{
    Routing, SPAN_COLUMNS,
    args::{Group, Pick, RowScale},
    offsets::Offsets,
    workspace::SPARE_SCALES,
};

/// The sizes of a mixture of experts.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub routing: Routing,
    pub width: usize,
    /// That of the widest expert.
    pub hidden_width: usize,
}

/// Offsets for one size of step.
pub(super) struct Layout {
    pub picks: usize,
    pub groups: usize,
    pub group_count: usize,
    /// The split operand, then the gathered one, then the experts' products.
    pub gathered: usize,
    pub gathered_scales: usize,
    pub hidden: usize,
    pub hidden_scales: usize,
    pub scores: usize,
    pub bytes: usize,
}

impl Sizes {
    /// The routed experts and the shared one.
    pub fn scores(self) -> usize {
        self.routing.experts + usize::from(self.routing.shared)
    }

    fn most_used(self, rows: usize) -> usize {
        self.scores().min(rows * self.routing.slots())
    }

    pub fn most_groups(self, rows: usize, group_rows: usize) -> usize {
        let used = self.most_used(rows);
        used + (rows * self.routing.slots() - used) / group_rows
    }

    /// The number of groups if rows choose evenly.
    pub fn likely_groups(self, rows: usize, group_rows: usize) -> f64 {
        let Routing { experts, chosen, shared, .. } = self.routing;
        let share = chosen as f64 / experts as f64;
        let (used, full) = (1.0 - (1.0 - share).powi(rows as i32), share * rows as f64 / group_rows as f64);
        experts as f64 * used * (full + 0.5).max(1.0) + (usize::from(shared) * rows.div_ceil(group_rows)) as f64
    }

    /// Nothing lies before `start`.
    pub fn layout(self, rows: usize, start: usize) -> Layout {
        // Each expert's rows start at an even one.
        let gathered = (rows * self.routing.slots() + self.most_used(rows)).max(2 * rows);
        let mut offsets = Offsets::after(start);
        let scales = (gathered + SPARE_SCALES) * size_of::<RowScale>();
        Layout {
            picks: offsets.place(rows * self.routing.slots() * size_of::<Pick>()),
            groups: offsets.place(self.most_groups(rows, Routing::FEWEST_GROUP_ROWS) * size_of::<Group>()),
            group_count: offsets.place(size_of::<i32>()),
            gathered: offsets.place(gathered * row_bytes::<f32>(self.width)),
            gathered_scales: offsets.place(scales),
            hidden: offsets.place(gathered * row_bytes::<u16>(self.hidden_width)),
            hidden_scales: offsets.place(scales),
            scores: offsets.place(2 * rows * row_bytes::<f32>(2 * self.scores())),
            bytes: offsets.end(),
        }
    }
}

/// The distance between rows of `T`.
pub(super) fn row_bytes<T>(width: usize) -> usize {
    width.next_multiple_of(SPAN_COLUMNS) * size_of::<T>()
}
