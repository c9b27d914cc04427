//! Rebuilds the crate when a kernel, which it embeds, changes.

fn main() {
    println!("cargo::rerun-if-changed=kernels");
}
