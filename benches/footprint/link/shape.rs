//! The links that are measured.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Shape {
    /// The round trip.
    pub millis: u32,
    pub kbit_per_second: u32,
    pub loss_percent: u32,
}

impl Shape {
    pub const NARROW: Self = Self {
        kbit_per_second: 64,
        ..Self::broad(1000)
    };
    pub const LOSSY: Self = Self {
        loss_percent: 2,
        ..Self::broad(300)
    };

    pub const fn broad(millis: u32) -> Self {
        Self {
            millis,
            kbit_per_second: 10_000,
            loss_percent: 0,
        }
    }

    pub fn round_trip(self) -> Duration {
        Duration::from_millis(self.millis.into())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} ms", self.millis)?;
        if self.kbit_per_second != Self::broad(0).kbit_per_second {
            write!(out, ", {} kbit/s", self.kbit_per_second)?;
        }
        if self.loss_percent > 0 {
            write!(out, ", {}% loss", self.loss_percent)?;
        }
        Ok(())
    }
}

/// Those that a row runs on.
#[derive(Clone, Copy)]
pub enum Links {
    Each,
    /// It is long, or the round trip makes no difference to it.
    One,
    Own(Shape),
}

impl Links {
    pub fn shapes(self, chosen: &[u32]) -> Vec<Shape> {
        let round_trips: &[u32] = match (self, chosen) {
            (Self::Own(shape), _) => return vec![shape],
            (Self::Each, []) => &[100, 300, 600],
            (Self::One, []) => &[300],
            _ => chosen,
        };
        round_trips.iter().copied().map(Shape::broad).collect()
    }
}
