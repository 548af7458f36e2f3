//! Panics, or only seems to, as its input says.

use std::hint::black_box;
use std::{io, panic, process, thread};

fn main() {
    let input = io::read_to_string(io::stdin()).unwrap_or_default();
    match input.as_str() {
        "index" => println!("{}", black_box(&[1][..])[input.len()]),
        "long" => panic!("{}", input.repeat(500)),
        "thread" => thread::spawn(|| panic!("in a thread")).join().unwrap(),
        "caught" => drop(panic::catch_unwind(|| panic!("caught"))),
        "exit" => process::exit(101),
        _ => {}
    }
}
