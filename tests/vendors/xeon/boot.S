# The boot sector of an emulated Xeon. It turns on long mode and all vector state, and calls main.
# Linux would refuse the tiles, since the emulator cannot trap their first use.
  .section .boot, "ax"
  .code16
  cli
  xor %ax, %ax
  mov %ax, %ds
  movl $0x2003, 0x1000  # the first entries of two tables
  movl $0, 0x1004
  movl $0x3003, 0x2000
  movl $0, 0x2004
  mov $0x3000, %di
  mov $0x83, %eax
map:  # a gigabyte, in pages of 2 MiB
  mov %eax, (%di)
  movl $0, 4(%di)
  add $0x200000, %eax
  add $8, %di
  cmp $0x4000, %di
  jb map
  mov $0x1000, %eax
  mov %eax, %cr3
  mov $0x40620, %eax  # PAE, SSE and XSAVE
  mov %eax, %cr4
  mov $0xc0000080, %ecx
  rdmsr
  bts $8, %eax  # long mode
  wrmsr
  lgdt table
  mov $0x80000013, %eax  # paging
  mov %eax, %cr0
  ljmp $8, $long_mode
  .code64
long_mode:
  xor %ecx, %ecx
  xor %edx, %edx
  mov $0x600e7, %eax  # the registers of AVX, AVX-512 and AMX
  xsetbv
  mov $0x4000000, %esp
  call main
  mov $0x8900, %dx  # the emulator's power switch
  mov $off, %esi
  mov $8, %ecx
  rep outsb
off:
  .ascii "Shutdown"
segments:
  .quad 0, 0x00209a0000000000
table:
  .word 15
  .long segments
  .org 510
  .word 0xaa55
  .section .note.GNU-stack
