#pragma once

#include "options/flags.h"
