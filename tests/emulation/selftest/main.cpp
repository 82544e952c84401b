#include "../../support/run_cases.hpp"
#include "selftest.hpp"

int main() { return run_cases("emulation", 60, {kernel_tests(), stream_tests(), fault_tests()}); }
