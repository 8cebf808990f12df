// Takes the place of the kernels' half.cuh, whose one line is PTX.
#pragma once

inline unsigned short to_half(float value) { return emulator::bit_cast<unsigned short>(_Float16(value)); }
