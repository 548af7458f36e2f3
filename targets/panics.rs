//! Panics, or only seems to, as its input says.

use std::hint::black_box;
use std::{io, panic, process, thread};

#[inline(never)]
fn allocate(len: usize) -> usize {
    black_box(Vec::<u64>::with_capacity(len)).capacity()
}

#[inline(never)]
fn reserve<T>(mut list: Vec<T>, len: usize) -> usize {
    list.reserve(len);
    black_box(list).capacity()
}

fn main() {
    let input = io::read_to_string(io::stdin()).unwrap_or_default();
    match input.as_str() {
        "index" => println!("{}", black_box(&[1][..])[input.len()]),
        "long" => panic!("{}", input.repeat(500)),
        "thread" => thread::spawn(|| panic!("in a thread")).join().unwrap(),
        // These all panic at one line of the standard library.
        "allocate" | "allocate again" => println!("{}", allocate(usize::MAX - input.len())),
        "reserve bytes" => println!("{}", reserve(vec![1_u8], usize::MAX - input.len())),
        "reserve words" => println!("{}", reserve(vec![1_u64], usize::MAX - input.len())),
        "caught" => drop(panic::catch_unwind(|| panic!("caught"))),
        "exit" => process::exit(101),
        _ => {}
    }
}
