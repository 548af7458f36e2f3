//! The facts behind the seed policies, on code whose shape is written out.

use collafl_tables::Survey;

use crate::Scratch;

const SHAPE: &str = r#"
const char *const verbs[] = {"GET", "not a keyword", "PUT", 0};
__asm__(".text; .globl _start; .type _start, @function; _start:"
        "   mov (%rsp), %eax; cmp $0x464c457f, %eax; je 1f;"
        "   hlt;"
        "1: mov (%rsi), %eax; lea 8(%rsi), %rdi; nopl (%rax); add %eax, 4(%rsi); call 8f;"
        "   lea verbs(%rip), %rdi; jmp 2f;"
        "2: test %eax, %eax; js 3f; inc %eax;"
        "3: test %ebx, %ebx; js 4f; inc %ebx;"
        "4: dec %ecx; jnz 2b;"
        "   hlt;"
        "8: lea 9f(%rip), %rdi; movb $1, (%rsi); ret;"
        ".section .rodata; 9: .asciz \"keyword\"; .text");
"#;

#[test]
fn an_edge_tells_of_the_paths_memory_accesses_and_constants_behind_it() {
    for flags in ["-pie -fPIE", "-no-pie -static"] {
        let scratch = Scratch::new();
        let program = scratch.compile("shape", SHAPE, &format!("cc -nostdlib -s {flags}"));
        let map = scratch.open(&[&program]);
        let mut surveys: Vec<Survey> =
            (0..map.edge_count() as u32).map(|slot| map.survey(slot).unwrap()).collect();
        surveys.sort_by_key(|survey| survey.edge);
        let [stop, enter, ..] = &surveys[..] else { panic!("{surveys:?}") };

        // Two diamonds in a row, in a loop whose way back is cut.
        let choices = enter.choices.iter().map(|&(slot, paths)| (map.edge(slot).unwrap(), paths));
        assert_eq!(choices.collect::<Vec<_>>(), [(stop.edge, 1), (enter.edge, 4)]);
        let memory = |survey: &Survey| survey.blocks.iter().map(|block| block.1).collect::<Vec<_>>();
        assert_eq!((memory(stop), memory(enter)), (vec![1, 0], vec![1, 2, 1, 0, 0]));
        assert_eq!(stop.constants, [b"\x7fELF"]);
        assert_eq!(enter.constants, [&b"\x7fELF"[..], b"keyword", b"GET", b"PUT"]);
    }
}
