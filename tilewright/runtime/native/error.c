/* The last error of each thread. */
#include "internal.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[2048];

const char *tw_last_error(void) { return message; }

tw_status twi_fail(tw_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

void twi_explain(const char *format, ...) {
  size_t used = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
}

tw_status twi_fail_as_run(const struct twi_tables *tables, const struct twi_context *context,
                          const char *prefix) {
  const char *const *pieces = tables->messages[context->error];
  twi_fail(TW_ERROR_RUN, "%s%s", prefix, pieces[0]);
  for (int i = 1; pieces[i]; i++)
    twi_explain("%" PRId64 "%s", context->error_values[i - 1], pieces[i]);
  return TW_ERROR_RUN;
}
