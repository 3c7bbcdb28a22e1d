/* An OpenMP program that multiplies before any parallel region, and prints each thread's cores. */
#define _GNU_SOURCE
#include <dirent.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

void cblas_dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int,
                 double, double *, int);

int main(void)
{
    double two = 2, square;
    cblas_dgemm(101, 111, 111, 1, 1, 1, 1, &two, 1, &two, 1, 0, &square, 1);
    DIR *threads = opendir("/proc/self/task");
    cpu_set_t cores;
    for (struct dirent *thread; (thread = readdir(threads));)
        if (atoi(thread->d_name) && !sched_getaffinity(atoi(thread->d_name), sizeof cores, &cores))
            printf("%d\n", CPU_COUNT(&cores));
    return square != 4 || omp_get_proc_bind() == omp_proc_bind_false;
}
