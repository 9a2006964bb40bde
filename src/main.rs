//! The `gpuwarden` executable. All logic is in the library crate, starting at `cli::main`.

fn main() {
    // Use `_exit`, since the driver's exit handlers can block indefinitely on a hung call.
    signal_hook::low_level::exit(gpuwarden::cli::main());
}
