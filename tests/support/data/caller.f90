! A Fortran program that knows nothing of caldgemm.
program caller
  implicit none
  integer, parameter :: n = 512
  double precision, allocatable :: a(:, :), b(:, :), c(:, :)

  allocate (a(n, n), b(n, n), c(n, n))
  a = 1
  b = a
  call dgemm('No transpose', 'transpose', n, n, n, 1d0, a, n, b, n, 0d0, c, n)
  print '(2f6.0)', minval(c), maxval(c)
  stop
end program caller
