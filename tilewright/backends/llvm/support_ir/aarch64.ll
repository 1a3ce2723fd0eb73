; One step of a spin. `yield` does nothing on most Arm cores, while `isb` takes a moment.
define internal void @relax() {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
