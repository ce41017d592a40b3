//! Builds the calls for the dynamic binding, and the adapters for collectors.

fn main() -> std::io::Result<()> {
    let files = ["runtime/calls.c", "collectors/boehm/port.c", "collectors/lua/port.c", "collectors/python/port.c"];
    println!("cargo::rerun-if-changed=runtime/calls.c\ncargo::rerun-if-changed=collectors");
    let generated = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    std::fs::write(generated.join("lma_port.h"), lma_port::C_HEADER)?;
    cc::Build::new().files(files).include(generated).opt_level(2).compile("lma_calls");
    Ok(())
}
