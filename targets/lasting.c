/* Changes what only a new start undoes, as the input's first byte says. Aborts if an earlier run has. */
#include "sample.h"

#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>

int main(int argc, char **argv) {
    int semaphore = semget(IPC_PRIVATE, 1, 0600), queue = msgget(IPC_PRIVATE, 0600);
    int file = memfd_create("", MFD_ALLOW_SEALING);
    int mapped = memfd_create("mapped", 0);
    char *view = ftruncate(mapped, 2) ? NULL : mmap(NULL, 2, PROT_READ | PROT_WRITE, MAP_SHARED, mapped, 0);
    long message[2] = {1};
    switch (read_input(argc, argv).bytes[0]) {
    case 's': CHECK(semctl(semaphore, 0, GETVAL) == 0 && !semop(semaphore, &(struct sembuf){0, 1, 0}, 1)); break;
    case 'u': CHECK(semctl(semaphore, 0, GETVAL) == 0 && !semop(semaphore, &(struct sembuf){0, 1, SEM_UNDO}, 1)); break;
    case 'q': CHECK(msgrcv(queue, message, 8, 0, IPC_NOWAIT) < 0 && !msgsnd(queue, message, 8, 0)); break;
    case 'm': CHECK(shmget(77, 4096, IPC_CREAT | IPC_EXCL | 0600) >= 0); break;
    case 'v': CHECK(view[0]++ == 0 && pwrite(mapped, "x", 1, 1) == 1); break;
    case 'f': CHECK(fcntl(file, F_GET_SEALS) == 0 && !fcntl(file, F_ADD_SEALS, F_SEAL_WRITE)); break;
    }
    return 0;
}
