#pragma once

#include <check.h>

TCase *doc_tests();
