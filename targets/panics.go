// Panics, or only seems to, as its input says.
package main

import (
	"encoding/binary"
	"io"
	"os"
	"sync"
)

var nowhere *int

func main() {
	input, _ := io.ReadAll(os.Stdin)
	switch string(input) {
	case "index":
		println(input[len(input)])
	case "nil":
		*nowhere = 1
	case "fatal":
		new(sync.Mutex).Unlock()
	case "misuse":
		binary.BigEndian.Uint64(input)
	case "caught":
		defer func() { recover() }()
		*nowhere = 2
	case "exit":
		os.Stderr.WriteString("panic: ")
		os.Exit(2)
	}
}
