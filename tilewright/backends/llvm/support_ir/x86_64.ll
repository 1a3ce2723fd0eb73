; One step of a spin: it leaves the core to its sibling hardware thread for a moment.
define internal void @relax() {
  call void @llvm.x86.sse2.pause()
  ret void
}
