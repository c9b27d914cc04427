//! `cargo bench`: the defaults of `castiron bench matmul` and `castiron bench attention`, on the best device.

use castiron::{Device, Options};
use castiron_bench::{Meter, Result, Row, attention, matmul};

fn main() -> Result<()> {
    let device = Device::open(&Options::default())?;
    let meter = Meter { repeats: 3, ceilings: Some(device.backend().measure_ceilings()?) };
    println!("{device}\n\n{}", matmul::Measurement::HEADING);
    matmul::run(&device, &matmul::Suite::default(), &meter, &mut |row| println!("{row}"))?;
    println!("\n{}", attention::Measurement::HEADING);
    attention::run(&device, &attention::Suite::default(), &meter, &mut |row| println!("{row}"))
}
